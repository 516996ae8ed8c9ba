-- | Holds the package's constants and structures to @gpu_tether.h@ by name, through a C compiler.
module Header (matchesTheHeader) where

import Data.Char (isUpper, toUpper)
import Data.List (isPrefixOf, sort)
import System.Exit (ExitCode (..))
import System.Process (readCreateProcessWithExitCode, shell)

import GPUTether.Foreign
import Support

constants :: [(String, Int)]
constants = enumerated Ok ++ enumerated StepStop ++ [("GT_DEFAULT_DEVICE", fromIntegral gtDefaultDevice)]
  ++ map (fmap fromIntegral)
    [ ("GT_ABI_VERSION", gtAbiVersion), ("GT_READ", gtRead), ("GT_WRITE", gtWrite), ("GT_VALUE", gtValue)
    , ("GT_LOCAL", gtLocal), ("GT_INT8", gtInt8), ("GT_UINT8", gtUint8), ("GT_INT16", gtInt16)
    , ("GT_UINT16", gtUint16), ("GT_INT32", gtInt32), ("GT_UINT32", gtUint32), ("GT_INT64", gtInt64)
    , ("GT_UINT64", gtUint64), ("GT_FLOAT32", gtFloat32), ("GT_FLOAT64", gtFloat64)
    ]

-- | The header's constants for which the package has no use.
unused :: [String]
unused = words "GT_BORROWED GT_OWNED GT_FLOAT16 GT_HISTORY_TRACE GT_HISTORY_TIMELINE GT_HISTORY_PAGE"

enumerated :: (Enum a, Show a) => a -> [(String, Int)]
enumerated first = [("GT" ++ concatMap shout (show it), fromEnum it) | it <- [first ..]]
  where shout letter = ['_' | isUpper letter] ++ [toUpper letter]

conditions :: Layout -> [String]
conditions layout@(Layout struct names) = equal ("sizeof(" ++ struct ++ ")") (8 * length names) : concatMap field names
  where
    field name =
      [ equal ("offsetof(" ++ struct ++ ", " ++ name ++ ")") (8 * fieldIndex layout name)
      , equal ("sizeof(((" ++ struct ++ " *)0)->" ++ name ++ ")") (if name == "kind" then 4 else 8)
      ]

equal :: String -> Int -> String
equal expression value = expression ++ " == " ++ show value

-- | The header is found through pkg-config, or @CPATH@.
compile :: String -> [String] -> IO (ExitCode, String, String)
compile flag claims = readCreateProcessWithExitCode (shell command) . unlines $
  "#include <gpu_tether.h>" : ["_Static_assert(" ++ it ++ ", " ++ show it ++ ");" | it <- claims]
  where command = "cc $(pkg-config --cflags gpu-tether 2>/dev/null) " ++ flag ++ " -xc -"

matchesTheHeader :: IO ()
matchesTheHeader = do
  let layouts = [optionsLayout, memoryLayout, statsLayout, reportLayout, argumentLayout, placeLayout]
  compile "-fsyntax-only" (map (uncurry equal) constants ++ concatMap conditions layouts)
    >>= expect (ExitSuccess, "", "")
  (planted, _, _) <- compile "-fsyntax-only" (conditions (Layout "gt_place" (words "memory address offset")))
  expect False (planted == ExitSuccess)
  (_, macros, _) <- compile "-E -dM" []
  let defined = [name | _ : name : _ <- map words (lines macros), "GT_" `isPrefixOf` name]
  expect (sort unused) (sort (filter (`notElem` map fst constants) defined))
