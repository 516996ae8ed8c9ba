-- | Repeating the calls that allocate or submit, and collecting garbage in between, as the
-- library's @gt_retry_step@ says.
module GPUTether.Patience (patiently, patientlyAfter, submitting, relievePressure) where

import Control.Concurrent (yield)
import Control.Concurrent.MVar (putMVar, tryTakeMVar)
import Control.Exception (allowInterrupt, bracket, finally, interruptible, onException)
import Control.Monad (unless, when)
import Data.Maybe (fromMaybe)
import Foreign (Ptr, nullPtr, peek, toBool, toIntegralSized)
import System.Mem (performMajorGC, performMinorGC)

import GPUTether.Context
import GPUTether.Event
import GPUTether.Foreign

-- | What a call is made on.
class Site a where
  -- | Lends its context, which for a queue is there even if that has been released by hand.
  withContext :: a -> (Context -> IO b) -> IO b

instance Site Context where
  withContext = flip ($)

instance Site Queue where
  withContext queue action = bracket (using queue (create contextFinalizer . gt_queue_context)) release $ \handle ->
    action (queueContext queue) {contextHandle = handle}

-- | Repeats a call until there is room for it, or the context's 'waitLimit' has passed.
patiently :: Site a => a -> Call -> Call
patiently site call = patientlyAfter call site call

-- | As 'patiently', with another call for the first attempt. Like any 'Call', it runs masked.
patientlyAfter :: Site a => Call -> a -> Call -> Call
patientlyAfter first site later out = first out `orElse` \status -> do
  (context, retry) <- withContext site (\it -> (,) it <$> newRetry it) `onException` discard
  follow context retry status `finally` release retry
  where
    call `orElse` recover = call >>= \status -> if status == 0 then pure status else recover status
    discard = peek out >>= gt_error_release
    follow context retry status = peek out >>= nextStep retry >>= \step ->
      if step == StepStop then pure status else do
        discard
        when (step == StepCollectAll) (emptyCaches context)
        run step
        later out `orElse` follow context retry

-- | As 'patiently', for a call that submits work.
submitting :: Queue -> (Ptr QueueT -> EventOut -> Call) -> IO Event
submitting queue call = using queue $ \it -> Event <$> create eventFinalizer (patiently queue . call it)

-- | The collector sees a buffer as a few bytes, so it has to be told when memory is filling up.
relievePressure :: Queue -> IO ()
relievePressure queue = do
  pressed <- onStatus Null (pure False) (toBool <$> using (queueContext queue) gt_context_take_pressure)
  when pressed $ bracket (newRetry (queueContext queue)) release follow
  where follow retry = nextStep retry nullPtr >>= \step -> unless (step == StepStop) (run step >> follow retry)

newRetry :: Context -> IO (Handle RetryT)
newRetry context = using context $ \it -> create retryFinalizer (gt_retry_new it nanoseconds)
  where
    seconds = min 1e10 (waitLimit (contextOptions context))
    nanoseconds = fromMaybe (-1) (toIntegralSized (round (seconds * 1e9) :: Integer))

nextStep :: Handle RetryT -> Ptr ErrorT -> IO Step
nextStep retry failure = using retry $ \it -> toEnum . fromIntegral <$> gt_retry_step it failure

run :: Step -> IO ()
run step = allowInterrupt >> case step of
  StepCollectYoung -> collect performMinorGC
  StepCollectAll -> collect performMajorGC
  _ -> yield
  where
    -- GHC runs the C finalizers that one collection has found by the start of the next, and the
    -- others on a thread of their own.
    collect garbage = drain >> garbage >> yield >> performMinorGC

emptyCaches :: Context -> IO ()
emptyCaches context = bracket (tryTakeMVar turn) (mapM_ (putMVar turn)) (mapM_ (const hook))
  where
    turn = shortageTurn context
    hook = interruptible (onShortage (contextOptions context))
