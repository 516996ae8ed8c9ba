{-# LANGUAGE TypeFamilies #-}

-- | Devices, contexts and queues.
module GPUTether.Context
  ( devices, Context (..), Options (..), defaultOptions, newContext, contextName, rawContext
  , Queue (..), newQueue, Stats (..), stats, trim, CloseReport (..), closeContext
  , sliceNs, inSlices
  ) where

import Control.Concurrent.MVar (MVar, newMVar)
import Control.Exception (allowInterrupt, throwIO, try)
import Control.Monad (unless, when, (>=>))
import Data.Maybe (catMaybes, fromMaybe)
import Foreign

import GPUTether.Foreign

-- | The longest that the library waits in one call. An asynchronous exception cannot arrive during
-- a foreign call, so longer waits are made of several.
sliceNs :: Int64
sliceNs = 5000000

-- | Repeats a wait of one slice until it succeeds.
inSlices :: IO a -> IO a
inSlices call = try call >>= either again pure
  where
    again failure
      | errorStatus failure `elem` [TimedOut, Interrupted] = allowInterrupt >> inSlices call
      | otherwise = throwIO failure

-- | The names of the devices of @cuda@, @opencl@, @mock@ or @mock-segments@.
devices :: String -> IO [String]
devices backend = do
  list <- withText backend $ create devicesFinalizer . gt_devices_list
  let from index it = do
        name <- gt_devices_name it index
        if name == nullPtr then pure [] else (:) <$> peekText name <*> from (index + 1) it
  using list (from 0)

data Options = Options
  { device :: Maybe Int -- ^ An index into 'devices'. By default, the first GPU.
  , budget :: Maybe Int -- ^ The most bytes of device memory that may be reserved.
  , pinnedBudget :: Maybe Int
  , maxPendingSubmissions :: Maybe Int
  , waitLimit :: Double -- ^ The seconds for which an allocation or a submission may wait.
  , onShortage :: IO ()
  -- ^ Empties caches before a full collection, on one allocating thread at a time. It may use the
  -- context.
  }

defaultOptions :: Options
defaultOptions = Options Nothing Nothing Nothing Nothing 60 (pure ())

-- | One device and its pools.
data Context = Context
  { contextHandle :: Handle ContextT
  , contextOptions :: Options
  , shortageTurn :: MVar () -- ^ Empty while 'onShortage' runs. Nobody waits for it.
  }

instance Resource Context where
  type Native Context = ContextT
  handleOf = contextHandle

newContext :: String -> Options -> IO Context
newContext backend options = do
  let counts = map ($ options) [budget, pinnedBudget, maxPendingSubmissions]
      count field = fromMaybe 0 (field options)
      fields =
        [ ("budget", count budget), ("host_budget", count pinnedBudget), ("wait_limit_ns", fromIntegral sliceNs)
        , ("max_pending_submissions", count maxPendingSubmissions)
        ]
  when (any (<= 0) (catMaybes counts)) $ refuse Invalid "budgets and limits must be positive"
  unless (waitLimit options >= 0) $ refuse Invalid "a time limit must be zero or more seconds"
  number <- case device options of
    Nothing -> pure gtDefaultDevice
    Just index | index >= 0, Just number <- toIntegralSized index -> pure number
    Just index -> refuse Invalid ("there is no device " ++ show index)
  handle <- withText backend $ \name -> withStruct optionsLayout fields $
    create contextFinalizer . gt_context_new name number
  Context handle options <$> newMVar ()

contextName :: Context -> IO String
contextName context = using context (gt_context_name >=> peekText)

-- | The @CUcontext@ or @cl_context@, for as long as the context lives.
rawContext :: Context -> IO (Ptr ())
rawContext context = using context (output . gt_context_raw)

data Stats = Stats
  { deviceMemory, pinnedMemory :: MemoryStats
  , pendingSubmissions, awaitingTrim, awaitingOwner, driverMemoryCalls, hostWaits, failedReleases :: Int
  , queuesAwaitingFence :: Int
  }
  deriving (Eq, Show)

stats :: Context -> IO Stats
stats context =
  withStruct memoryLayout [] $ \onDevice -> withStruct memoryLayout [] $ \pinned -> withStruct statsLayout [] $ \rest -> do
    using context $ \it -> check (gt_context_stats it onDevice pinned rest)
    let at = peekField statsLayout rest
    Stats <$> peekMemoryStats onDevice <*> peekMemoryStats pinned
      <*> at "pending_submissions" <*> at "awaiting_trim" <*> at "awaiting_owner" <*> at "driver_memory_calls"
      <*> at "host_waits" <*> at "failed_releases" <*> at "queues_awaiting_fence"

-- | Gives free memory back to the driver.
trim :: Context -> IO ()
trim context = using context $ \it -> inSlices (check (gt_context_trim it sliceNs nullPtr))

-- | What 'closeContext' had to leave.
data CloseReport = CloseReport
  { buffersLeft, queuesLeft, programsLeft, keptValuesLeft :: Int
  , contextReleased :: Bool
  , undetachedQueues :: Int
  }
  deriving (Eq, Show)

-- | Refuses new work, waits for what is pending and releases all that no handle holds. This is
-- optional: a context that is garbage ends by itself.
closeContext :: Context -> IO CloseReport
closeContext context = withStruct reportLayout [] $ \report -> do
  using context $ \it -> inSlices (check (gt_context_close it sliceNs nullPtr report))
  let at = peekField reportLayout report
  CloseReport <$> at "live_buffers" <*> at "live_queues" <*> at "live_objects" <*> at "awaiting_owner"
    <*> (toBool <$> at "released") <*> at "undetached_queues"

-- | An in-order stream of work.
data Queue = Queue {queueHandle :: Handle QueueT, queueContext :: Context}

instance Resource Queue where
  type Native Queue = QueueT
  handleOf = queueHandle

newQueue :: Context -> IO Queue
newQueue context = using context $ \it -> (`Queue` context) <$> create queueFinalizer (gt_queue_new it)
