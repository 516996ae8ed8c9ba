{-# LANGUAGE DataKinds, RoleAnnotations, ScopedTypeVariables, TypeFamilies #-}

-- | Typed buffers, and copies to, from and between them.
module GPUTether.Buffer
  ( Buffer, Memory (..), bufferLength, alloc, allocPinned, Access (..), accessCode, withMapped
  , upload, uploadFrom, download, startDownload, copy, fill
  ) where

import Control.Exception (bracket)
import Control.Monad (when)
import Foreign

import GPUTether.Context
import GPUTether.Event
import GPUTether.Foreign
import GPUTether.Patience

data Memory = Device | Pinned

-- | Memory for any queue of one context. Uses that conflict are ordered on the device, and the
-- memory of a collected buffer is reused only after the work that uses it.
data Buffer (memory :: Memory) a = Buffer
  { bufferLength :: !Int -- ^ The number of elements.
  , bufferBytes :: !Int
  , bufferHandle :: !(Handle BufferT)
  }

type role Buffer nominal nominal

instance Resource (Buffer memory a) where
  type Native (Buffer memory a) = BufferT
  handleOf = bufferHandle

allocWith
  :: forall memory a. Storable a => Queue -> Int -> (Ptr QueueT -> Int -> Ptr (Ptr BufferT) -> Call) -> IO (Buffer memory a)
allocWith queue count obtain = do
  let bytes = toInteger count * toInteger (sizeOf (undefined :: a))
  when (count < 0 || bytes > toInteger (maxBound :: Int)) $
    refuse Invalid ("a buffer cannot have " ++ show count ++ " elements")
  handle <- using queue $ \it -> create bufferFinalizer (obtain it (fromInteger bytes))
  relievePressure queue
  pure (Buffer count (fromInteger bytes) handle)

-- | Allocates this many elements, with unspecified contents, collecting garbage if need be.
alloc :: Storable a => Queue -> Int -> IO (Buffer 'Device a)
alloc queue count = allocWith queue count $ \it bytes out ->
  patientlyAfter (gt_queue_try_alloc it bytes out) queue (gt_queue_alloc it bytes out)

-- | As 'alloc', in host memory that the device can copy to and from.
allocPinned :: Storable a => Queue -> Int -> IO (Buffer 'Pinned a)
allocPinned queue count = allocWith queue count $ \it bytes -> patiently queue . gt_queue_alloc_pinned it bytes

data Access = ReadOnly | ReadWrite
  deriving (Eq, Show)

accessCode :: Access -> Word32
accessCode ReadOnly = gtRead
accessCode ReadWrite = gtWrite

-- | Waits for the conflicting uses of a pinned buffer, then lends its memory to an action, which
-- must submit no conflicting use.
withMapped :: Access -> Buffer 'Pinned a -> (Ptr a -> IO b) -> IO b
withMapped access buffer action = using buffer $ \it ->
  inSlices (output (gt_buffer_map it (accessCode access) sliceNs nullPtr)) >>= action

-- | Allocates a buffer and enqueues a copy of a list into it. Nothing is locked while the list is
-- forced, so it may itself be computed on this queue (F4).
upload :: Storable a => Queue -> [a] -> IO (Buffer 'Device a)
upload queue values = withArrayLen values $ \count source -> do
  buffer <- alloc queue count
  buffer <$ uploadFrom queue buffer source

-- | Enqueues a copy of a whole buffer's worth of memory, which is free again when this returns.
uploadFrom :: Queue -> Buffer 'Device a -> Ptr a -> IO Event
uploadFrom queue buffer source = using buffer (from 0)
  where
    -- In parts, so that no call has to wait for its own staging memory, and start over.
    most = max 1 (maybe id (min . (`div` 2)) (pinnedBudget (contextOptions (queueContext queue))) (16 * 1024 * 1024))
    from offset to = do
      let part = min most (bufferBytes buffer - offset)
      event <- submitting queue $ \it -> gt_queue_upload it to offset (source `plusPtr` offset) part
      if offset + part == bufferBytes buffer then pure event else from (offset + part) to

-- | Enqueues a copy to a new pinned buffer.
startDownload :: Storable a => Queue -> Buffer 'Device a -> IO (Buffer 'Pinned a, Event)
startDownload queue buffer = do
  pinned <- allocPinned queue (bufferLength buffer)
  (,) pinned <$> copy queue pinned buffer

-- | Copies a buffer to a list, and waits for it.
download :: Storable a => Queue -> Buffer 'Device a -> IO [a]
download queue buffer = bracket (allocPinned queue (bufferLength buffer)) release $ \pinned -> do
  copy queue pinned buffer >>= wait
  withMapped ReadOnly pinned (peekArray (bufferLength pinned))

-- | Enqueues a copy to the first buffer from the second, of the same length. One may be pinned.
copy :: Queue -> Buffer to a -> Buffer from a -> IO Event
copy queue destination source = do
  when (bufferLength destination /= bufferLength source) . refuse Invalid $
    "cannot copy " ++ show (bufferLength source) ++ " elements to " ++ show (bufferLength destination)
  using destination $ \to -> using source $ \from ->
    submitting queue $ \it -> gt_queue_copy it from 0 to 0 (bufferBytes source)

-- | Enqueues a write of a value to every element. Elements have 1, 2, 4, 8 or 16 bytes.
fill :: Storable a => Queue -> Buffer 'Device a -> a -> IO Event
fill queue buffer value = with value $ \bytes -> using buffer $ \to ->
  submitting queue $ \it -> gt_queue_fill it to 0 (bufferBytes buffer) bytes (sizeOf value)
