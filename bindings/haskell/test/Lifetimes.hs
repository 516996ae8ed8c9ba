{-# LANGUAGE DataKinds #-}

-- | Handles that end at awkward moments: under a finalizer, inside a call, and by an exception.
module Lifetimes (lifetimes) where

import Control.Concurrent
import Control.Exception
import Control.Monad
import Data.IORef
import Foreign hiding (void)
import System.Mem (performMajorGC)

import GPUTether
import Support

lifetimes :: [String] -> IO ()
lifetimes backends = forM_ backends $ \backend -> mapM_ ($ backend)
  [ aFinalizerIsRefusedWhatDiedWithIt
  , aFinalizerUsesWhatIsStillHeld
  , aReleaseWaitsForTheCallsThatUseIt
  , exceptionsAnywhereLeaveThingsUsable
  ]

-- | Runs an action as the finalizer of something that is garbage now, once the C finalizers of that
-- collection have run.
asFinalizer :: IO () -> IO ()
asFinalizer action = do
  result <- newEmptyMVar
  key <- newIORef ()
  _ <- mkWeakIORef key $ performMajorGC >> try action >>= putMVar result
  collectUntil (not <$> isEmptyMVar result)
  takeMVar result >>= either (\failure -> throwIO (failure :: SomeException)) pure

aFinalizerIsRefusedWhatDiedWithIt :: String -> IO ()
aFinalizerIsRefusedWhatDiedWithIt backend = do
  held <- newQueue =<< newContext backend defaultOptions
  root <- newStablePtr held
  context <- newContext backend defaultOptions
  queue <- newQueue (queueContext held)
  buffer <- upload held [1, 1, 1, 1 :: Int32]
  (pinned, event) <- startDownload held buffer
  ofOpenCl <- forM (filter (== "opencl") [backend]) $ \_ -> do
    program <- newProgram (queueContext held) "kernel void nothing() {}"
    kernel <- newKernel program "nothing"
    pure [void (newKernel program "nothing"), void (launch held kernel (over 1) [])]
  asFinalizer $ do
    mapM_ (expectStatus Null) $ concat ofOpenCl ++
      [ void (contextName context), void (stats context), void (queueEvent queue), void (download held buffer)
      , withMapped ReadOnly pinned (const (pure ())), wait event, keepAlive event ()
      , void (submit held $ \it -> void (claim it ReadOnly buffer))
      ]
    release context >> release queue >> release buffer >> release event
  freeStablePtr root

aFinalizerUsesWhatIsStillHeld :: String -> IO ()
aFinalizerUsesWhatIsStillHeld backend = do
  queue <- newQueue =<< newContext backend defaultOptions {budget = Just (8 * mebibyte)}
  buffer <- upload queue [1, 2, 3 :: Int32]
  root <- newStablePtr (queue, buffer)
  asFinalizer $ do
    replicateM_ 40 (alloc queue mebibyte :: IO (Buffer 'Device Word8))
    download queue buffer >>= expect [1, 2, 3]
  freeStablePtr root

aReleaseWaitsForTheCallsThatUseIt :: String -> IO ()
aReleaseWaitsForTheCallsThatUseIt backend = do
  context <- newContext backend defaultOptions {budget = Just (8 * mebibyte)}
  queue <- newQueue context
  pinned <- allocPinned queue 1 :: IO (Buffer 'Pinned Int32)
  let live = liveBuffers . pinnedMemory <$> stats context
  withMapped ReadWrite pinned $ \_ -> do
    release pinned
    expectStatus Null (withMapped ReadOnly pinned peek)
    live >>= expect 1
  live >>= expect 0
  -- A queue that outlives its context's handle still collects.
  release context
  replicateM_ 40 (alloc queue mebibyte :: IO (Buffer 'Device Word8))

-- | Wherever an exception from another thread lands, nothing stays claimed or live.
exceptionsAnywhereLeaveThingsUsable :: String -> IO ()
exceptionsAnywhereLeaveThingsUsable backend = do
  context <- newContext backend defaultOptions {budget = Just (8 * mebibyte), maxPendingSubmissions = Just 4}
  queue <- newQueue context
  buffer <- upload queue [0 :: Int32]
  let work = do
        garbage <- alloc queue (3 * mebibyte) :: IO (Buffer 'Device Word8)
        event <- submit queue $ \it -> claim it ReadWrite buffer >> void (claim it ReadOnly garbage)
        keepAlive event garbage >> wait event
        fill queue buffer 1 >> download queue buffer >>= expect [1]
  forM_ [0 .. 299 :: Int] $ \turn -> do
    ended <- newEmptyMVar
    worker <- forkFinally (forever work) (putMVar ended)
    threadDelay (10 * turn) >> throwTo worker UserInterrupt
    takeMVar ended >>= either (expect (Just UserInterrupt) . fromException) pure
  work
  release buffer
  let live it = liveBuffers (deviceMemory it) + liveBuffers (pinnedMemory it)
  collectUntil ((== 0) . live <$> stats context)
  release queue
  closeContext context >>= expect (CloseReport 0 0 0 0 True 0)
