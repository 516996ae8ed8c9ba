-- | Pooled GPU memory that the garbage collector may free at any moment, over @libgpu_tether@.
--
-- Link with @-threaded@, and wrap @main@ in 'withGPUTether'. Any thread may use any value. No call
-- stops other threads, and each wait for the device can be ended by 'System.Timeout.timeout',
-- 'Control.Concurrent.killThread' or Ctrl-C, and then repeated.
module GPUTether
  ( withGPUTether
    -- * Contexts and queues
  , devices, Context, Options (..), defaultOptions, newContext, contextName, rawContext
  , Queue, newQueue, queueContext
  , Stats (..), MemoryStats (..), stats, trim, CloseReport (..), closeContext
    -- * Buffers
  , Buffer, Memory (..), bufferLength, alloc, allocPinned, Access (..), withMapped
  , upload, uploadFrom, download, startDownload, copy, fill
    -- * Events
  , Event, queueEvent, isFinished, wait, keepAlive
    -- * Kernels and driver calls
  , Program, newProgram, newProgramFrom, Kernel, newKernel, Argument (..), Grid (..), over, launch, launchIn
  , Submission, Place (..), submit, claim, rawQueue, watchEvent
    -- * Errors and early release
  , TetherError (..), Status (..), Resource, release
  ) where

import Control.Concurrent (rtsSupportsBoundThreads)
import Control.Exception (finally)
import Control.Monad (unless, when)

import GPUTether.Buffer
import GPUTether.Context
import GPUTether.Event
import GPUTether.Foreign
import GPUTether.Kernel

-- | Wraps the whole of @main@. At exit GHC runs every C finalizer, even of a handle that another
-- thread's call is still using, so the library has to be told first that the process is ending (R12).
withGPUTether :: IO a -> IO a
withGPUTether program = do
  unless rtsSupportsBoundThreads $ fail "gpu-tether needs a program that is linked with -threaded"
  version <- gt_abi_version
  when (version < gtAbiVersion) $ fail "libgpu_tether is too old for this package"
  program `finally` gt_shut_down
