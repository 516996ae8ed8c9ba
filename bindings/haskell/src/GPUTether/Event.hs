{-# LANGUAGE TypeFamilies #-}

-- | Waiting for the device in the I/O manager, and keeping values alive until it has finished.
module GPUTether.Event (Event (..), queueEvent, isFinished, wait, keepAlive, drain) where

import Control.Concurrent (forkIOWithUnmask, threadWaitRead)
import Control.Concurrent.MVar (MVar, modifyMVar, newMVar, withMVar)
import Control.Exception (bracket, mask_, uninterruptibleMask_)
import Control.Monad (forever, unless, when)
import Foreign
import GHC.Conc (closeFdWith)
import System.IO.Unsafe (unsafePerformIO)
import System.Posix.Types (Fd (..))

import GPUTether.Context
import GPUTether.Foreign

-- | Completes when a submission, and all before it on its queue, have finished.
newtype Event = Event (Handle EventT)

instance Resource Event where
  type Native Event = EventT
  handleOf (Event handle) = handle

-- | An event that completes with everything submitted to a queue so far.
queueEvent :: Queue -> IO Event
queueEvent queue = using queue $ fmap Event . create eventFinalizer . gt_queue_event

-- | Throws if the device has failed.
isFinished :: Event -> IO Bool
isFinished event = using event $ fmap toBool . output . gt_event_poll

-- | Suspends this thread, and no operating system thread, until the work has finished.
wait :: Event -> IO ()
wait event = do
  finished <- isFinished event
  unless finished $ do
    bracket (using event $ create descriptorFinalizer . gt_event_descriptor) dismiss $ \descriptor ->
      using descriptor gt_descriptor_fd >>= threadWaitRead . Fd
    wait event
  where
    -- The I/O manager's lock is held briefly, and it must forget the number before that is reused.
    dismiss descriptor = uninterruptibleMask_ $
      using descriptor gt_descriptor_fd >>= closeFdWith (const (release descriptor)) . Fd

-- | The mailbox for tokens, once there is one. It lasts as long as the process.
mailbox :: MVar (Maybe (Ptr OwnerT))
mailbox = unsafePerformIO (newMVar Nothing)
{-# NOINLINE mailbox #-}

-- | Keeps a value from being collected until the event's work has finished. This is for a
-- 'ForeignPtr' that a driver call in 'GPUTether.submit' was given. Buffers need none of it.
keepAlive :: Event -> a -> IO ()
keepAlive event value = uninterruptibleMask_ $ do
  -- An exception in the short wait for the mailbox would let the value go under the device.
  owner <- modifyMVar mailbox $ fmap (\it -> (Just it, it)) . maybe startDraining pure
  token <- newStablePtr value
  -- After any other failure the work may go on, so the value stays for good.
  onStatus Closed (freeStablePtr token) $
    using event $ \it -> check (gt_event_keep_alive it owner (castStablePtrToPtr token))

startDraining :: IO (Ptr OwnerT)
startDraining = do
  owner <- gt_owner_new
  number <- output (gt_owner_descriptor owner) >>= gt_descriptor_fd
  _ <- forkIOWithUnmask $ \unmask -> unmask . onStatus Exiting (pure ()) . forever $
    threadWaitRead (Fd number) >> drain
  pure owner

-- | Lets go of the values whose work has finished.
drain :: IO ()
drain = mask_ . withMVar mailbox . mapM_ $ \owner -> allocaArray capacity $ \tokens ->
  let again = do
        count <- output (gt_owner_drain owner tokens capacity)
        peekArray count tokens >>= mapM_ (freeStablePtr . castPtrToStablePtr)
        when (count == capacity) again
   in again
  where capacity = 64
