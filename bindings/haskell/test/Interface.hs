{-# LANGUAGE DataKinds #-}

-- | Ordinary use, bad input, shortage, scheduling, keep-alive and exit.
module Interface (interface, leaveWorkPending) where

import Control.Concurrent
import Control.Exception
import Control.Monad
import Data.IORef
import Data.List (isInfixOf)
import Foreign hiding (void)
import qualified Foreign.Concurrent
import GHC.Conc (ThreadStatus (..), threadStatus)
import System.Mem (performMajorGC)
import System.Posix.Signals (sigINT, signalProcess)
import System.Posix.Process (getProcessID)
import System.Timeout (timeout)

import GPUTether
import Support

interface :: [String] -> IO ()
interface backends = do
  forM_ backends $ \backend -> mapM_ ($ backend)
    [ copiesKeepTheirData
    , badInputThrows
    , garbageWorth100BudgetsIsCollected
    , oldGarbageIsCollectedAndATrueShortageThrows
    , aWaitCanEndAndBeRepeated
    , backPressureCanEndAndBeRepeated
    , aValueIsKeptUntilItsWorkEnds
    ]
  when ("opencl" `elem` backends) kernelsTakeEveryKindOfArgument
  -- Last, since a second Ctrl-C would end the process. On OpenCL, its compiler has run by now.
  ctrlCEndsAWait (last backends)

queueOn :: String -> Options -> IO Queue
queueOn backend = newContext backend >=> newQueue

allocInts :: Queue -> Int -> IO (Buffer 'Device Int32)
allocInts = alloc

copiesKeepTheirData :: String -> IO ()
copiesKeepTheirData backend = do
  queue <- queueOn backend defaultOptions {pinnedBudget = Just (4 * mebibyte)}
  other <- newQueue (queueContext queue)
  let count = mebibyte `div` 2 + 3 -- more than is staged at once
  first <- upload queue (take count [1 ..])
  second <- allocInts queue count
  _ <- copy other second first
  _ <- fill queue first 7
  download queue second >>= expect (take count [1 ..])
  download other first >>= expect (replicate count 7)
  upload queue [] >>= download queue >>= expect ([] :: [Int32])

  pinned <- allocPinned queue 3
  small <- allocInts queue 3
  withMapped ReadWrite pinned (`pokeArray` [4, 5, 6])
  _ <- copy queue small pinned
  download queue small >>= expect [4, 5, 6]

kernelsTakeEveryKindOfArgument :: IO ()
kernelsTakeEveryKindOfArgument = do
  queue <- queueOn "opencl" defaultOptions
  program <- newProgram (queueContext queue) $ unlines
    [ "kernel void flip(global const int *from, global int *to, int add, local int *group) {"
    , "    group[get_local_id(0)] = from[get_global_id(0)];"
    , "    barrier(CLK_LOCAL_MEM_FENCE);"
    , "    to[get_global_id(0)] = group[1 - get_local_id(0)] + add;"
    , "}"
    ]
  kernel <- newKernel program "flip"
  from <- upload queue [1, 2, 3, 4 :: Int32]
  to <- allocInts queue 4
  _ <- launch queue kernel (Grid (4, 1, 1) (Just (2, 1, 1))) [In from, InOut to, Value (10 :: Int32), Local 8]
  download queue to >>= expect [12, 11, 14, 13]
  expectStatus Invalid (launch queue kernel (over (-1)) [])
  floats <- upload queue [1, 2, 3, 4 :: Float]
  let flipWith input add = launch queue kernel (Grid (4, 1, 1) (Just (2, 1, 1))) [input, InOut to, add, Local 8]
  expectStatus Invalid (flipWith (In floats) (Value (10 :: Int32)))
  expectStatus Invalid (flipWith (In from) (Value (10 :: Float)))
  count <- newProgram (queueContext queue) "kernel void count(global int *y) { y[0] = get_work_dim(); }" >>= (`newKernel` "count")
  let dimensionsOf run = run queue count (over 1) [InOut to] >> take 1 <$> download queue to
  mapM dimensionsOf [launch, launchIn 2, launchIn 3] >>= expect [[1], [2], [3]]
  expectStatus Invalid (launchIn 1 queue count (Grid (1, 2, 1) Nothing) [InOut to])
  expectStatus Invalid (launchIn 4 queue count (over 1) [InOut to])
  Left failure <- try (newKernel program "absent")
  expect True ("absent" `isInfixOf` errorMessage failure)

badInputThrows :: String -> IO ()
badInputThrows backend = do
  count <- length <$> devices backend
  expectStatus Invalid (newContext "abacus" defaultOptions)
  expectStatus Invalid (newContext backend defaultOptions {budget = Just (-1)})
  expectStatus Invalid (newContext backend defaultOptions {waitLimit = 0 / 0})
  expectStatus Unavailable (newContext backend defaultOptions {device = Just count})
  [queue, stranger] <- replicateM 2 (queueOn backend defaultOptions)
  [buffer, longer] <- mapM (upload queue) [[1], [1, 2 :: Int32]]
  mapM_ (expectStatus Invalid . allocInts queue) [-1, maxBound]
  expectStatus Invalid (copy queue buffer longer)
  expectStatus WrongContext (fill stranger buffer 0)
  escaped <- newEmptyMVar
  try (void . submit queue $ \it -> claim it ReadWrite buffer >> putMVar escaped it >> throwIO Overflow)
    >>= expect (Left Overflow)
  expectStatus Null (readMVar escaped >>= (`watchEvent` nullPtr))
  expectStatus Null (takeMVar escaped >>= rawQueue)
  download queue buffer >>= expect [1]
  mapM_ release [buffer, buffer, longer]
  expectStatus Null (fill queue buffer 0)
  release queue
  closeContext (queueContext queue) >>= expect (CloseReport 0 0 0 0 True 0)
  expectStatus Closed (newQueue (queueContext queue))

garbageWorth100BudgetsIsCollected :: String -> IO ()
garbageWorth100BudgetsIsCollected backend = do
  queue <- queueOn backend defaultOptions {budget = Just (8 * mebibyte), pinnedBudget = Just (8 * mebibyte)}
  replicateM_ 800 $ allocInts queue (mebibyte `div` 4) >>= \buffer -> fill queue buffer 1
  replicateM_ 800 (allocPinned queue mebibyte :: IO (Buffer 'Pinned Word8))
  queueEvent queue >>= wait
  it <- stats (queueContext queue)
  forM_ [deviceMemory it, pinnedMemory it] $ \memory ->
    expect True (peakReservedBytes memory > 0 && peakReservedBytes memory <= 8 * mebibyte)

oldGarbageIsCollectedAndATrueShortageThrows :: String -> IO ()
oldGarbageIsCollectedAndATrueShortageThrows backend = do
  queue <- queueOn backend defaultOptions {budget = Just (8 * mebibyte)}
  live <- allocInts queue (6 * mebibyte `div` 4) >>= newStablePtr
  Left failure <- try (allocInts queue mebibyte)
  expect (OutOfMemory, Just (6 * mebibyte)) (errorStatus failure, liveBytes <$> errorMemory failure)
  freeStablePtr live -- it has survived full collections, so no lesser one will find it
  allocInts queue mebibyte >>= expect mebibyte . bufferLength

aWaitCanEndAndBeRepeated :: String -> IO ()
aWaitCanEndAndBeRepeated backend = do
  queue <- queueOn backend defaultOptions
  open <- hold backend queue
  (pinned, event) <- upload queue [1, 2, 3 :: Int32] >>= startDownload queue
  let contents = withMapped ReadOnly pinned (peekArray 3)
  timeout 10000 (wait event) >>= expect Nothing
  timeout 10000 contents >>= expect Nothing
  isFinished event >>= expect False
  open >> wait event
  contents >>= expect [1, 2, 3]

backPressureCanEndAndBeRepeated :: String -> IO ()
backPressureCanEndAndBeRepeated backend = forM_ [1 / 0, 0.01] $ \limit -> do
  queue <- queueOn backend defaultOptions {maxPendingSubmissions = Just 4, waitLimit = limit}
  buffer <- allocInts queue 1
  open <- hold backend queue
  let flood = mapM_ (fill queue buffer) [1 .. 10]
  if isInfinite limit
    then do
      timeout 50000 flood >>= expect Nothing
      open >> flood
      download queue buffer >>= expect [10]
    else expectStatus BackPressure flood >> open

aValueIsKeptUntilItsWorkEnds :: String -> IO ()
aValueIsKeptUntilItsWorkEnds backend = do
  queue <- queueOn backend defaultOptions
  open <- hold backend queue
  event <- queueEvent queue
  collected <- newIORef (0 :: Int)
  replicateM_ 100 $ -- more than one drain takes
    Foreign.Concurrent.newForeignPtr nullPtr (atomicModifyIORef' collected (\n -> (n + 1, ()))) >>= keepAlive event
  -- Garbage that is younger than those values shows when the collector has had its chance at them.
  witnessed <- newIORef False
  _ <- Foreign.Concurrent.newForeignPtr nullPtr (writeIORef witnessed True)
  collectUntil (readIORef witnessed) >> performMajorGC
  readIORef collected >>= expect 0
  open
  collectUntil ((== 100) <$> readIORef collected) -- with no further call into the package

ctrlCEndsAWait :: String -> IO ()
ctrlCEndsAWait backend = do
  queue <- queueOn backend defaultOptions
  open <- hold backend queue
  event <- queueEvent queue
  me <- myThreadId
  let onceBlocked action = threadStatus me >>= \status -> case status of
        ThreadBlocked _ -> action
        _ -> threadDelay 1000 >> onceBlocked action
  try (forkIO (onceBlocked (getProcessID >>= signalProcess sigINT)) >> wait event) >>= expect (Left UserInterrupt)
  isFinished event >>= expect False
  open >> wait event

-- | Returns with work held, a value kept, a thread waiting and another inside the library.
leaveWorkPending :: String -> IO ()
leaveWorkPending backend = do
  queue <- queueOn backend defaultOptions {maxPendingSubmissions = Just 4}
  buffer <- allocInts queue 1
  _ <- hold backend queue
  (pinned, event) <- startDownload queue buffer
  keepAlive event pinned
  _ <- onOwnThread (wait event)
  _ <- onOwnThread (forever (fill queue buffer 0))
  collectUntil ((> 0) . hostWaits <$> stats (queueContext queue))
