-- | Runs each scenario in a process of its own, under a watchdog.
--
-- A scenario prints "passed" once the package has done the right thing. If it has a naive twin, that
-- then prints "critical" at the step that must hang, and hangs.
module Main (main) where

import Control.Exception (throwIO, try)
import Control.Monad (forM, unless, when)
import System.Environment (getArgs, getExecutablePath, lookupEnv)
import System.Exit (ExitCode (..), exitFailure)
import System.IO (Handle, hFlush, hGetLine, hIsEOF, stdout)
import System.Posix.Signals (sigKILL, signalProcess)
import System.Process
import System.Timeout (timeout)

import GPUTether
import Header
import Interface
import Lifetimes
import Reports
import Support

data Scenario = Scenario {right :: IO (), twin :: Maybe (IO ())}

scenarios :: [String] -> [(String, Scenario)]
scenarios backends =
  [ ("the interface, and garbage worth 100 budgets", Scenario (interface backends) Nothing)
  , ("constants and structures match the header", Scenario matchesTheHeader Nothing)
  , ("handles end under finalizers, calls and exceptions", Scenario (lifetimes backends) Nothing)
  , ("exit leaves work pending", Scenario (mapM_ leaveWorkPending backends) Nothing)
  , ("F4: a computation runs inside another", beside nestedWork)
  , ("F4: a wait stops no other thread", beside waitBesideCollection)
  , ("F4: finalizers run while the driver's releases block", styled finalizersWhileReleasesBlock)
  ]
  where
    beside it = Scenario (mapM_ (it Tethered) backends) (Just (it Naive (last backends)))
    styled it = Scenario (it Tethered) (Just (it Naive))

data Ending = Exited ExitCode | Stuck | Hung
  deriving (Eq, Show)

-- | Seconds after which a scenario is taken to have hung, and for which a twin must stay at its
-- critical step, which otherwise takes milliseconds.
watchdog, stuck :: Int
watchdog = 300
stuck = 2

-- | The lines that a scenario printed, and how it ended.
watch :: [String] -> IO ([String], Ending)
watch arguments = do
  self <- getExecutablePath
  (_, Just out, _, child) <- createProcess (proc self arguments) {std_out = CreatePipe}
  let follow seconds ending = timeout (seconds * 1000000) (nextLine out) >>= \next -> case next of
        Nothing -> getPid child >>= mapM_ (signalProcess sigKILL) >> ([], ending) <$ waitForProcess child
        Just Nothing -> (,) [] . Exited <$> waitForProcess child
        Just (Just line) -> do
          (rest, end) <- if line == "critical" then follow stuck Stuck else follow seconds ending
          pure (line : rest, end)
  follow watchdog Hung

nextLine :: Handle -> IO (Maybe String)
nextLine from = hIsEOF from >>= \ended -> if ended then pure Nothing else Just <$> hGetLine from

hasOpenCl :: IO Bool
hasOpenCl = do
  found <- try (devices "opencl") >>= either absent (pure . not . null)
  required <- maybe [] (words . map (\c -> if c == ',' then ' ' else c)) <$> lookupEnv "GPU_TETHER_REQUIRE"
  unless found $ do
    when ("opencl" `elem` required) $ fail "OpenCL is required, and has no device"
    putStrLn "skipped: Haskell's scenarios on OpenCL, which has no device here"
  pure found
  where absent failure = if errorStatus failure == Unavailable then pure False else throwIO failure

main :: IO ()
main = withGPUTether $ getArgs >>= \arguments -> case arguments of
  name : backends@(_ : _) | Just it <- lookup name (scenarios backends) ->
    right it >> say "passed" >> sequence_ (twin it)
  _ -> do
    backends <- (\found -> "mock" : ["opencl" | found]) <$> hasOpenCl
    results <- forM (scenarios backends) $ \(name, it) -> do
      let wanted = maybe (["passed"], Exited ExitSuccess) (const (["passed", "critical"], Stuck)) (twin it)
      got <- watch (name : backends)
      putStrLn $ if got == wanted then "ok: " ++ name else "FAILED: " ++ name ++ ": " ++ show got
      (got == wanted) <$ hFlush stdout
    unless (and results) exitFailure
