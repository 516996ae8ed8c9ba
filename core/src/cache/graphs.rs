//! The captures that a cache knows of, and the memory that their graphs keep.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use super::StreamCache;
use crate::backend::{Capturing, RawQueue};
use crate::diagnostics::Subject;
use crate::pool::Lease;
use crate::sync::Mutex;
use crate::{Queue, Result, Wait};

/// Memory that the graphs of one device share. Within it, what one capture has dropped serves the
/// next on the same stream. Nothing leaves it until the last clone has been dropped.
#[derive(Clone, Default)]
pub struct GraphPool(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    queues: BTreeMap<u64, Queue>,
    /// Older blocks that were freed in its captures.
    held: Vec<Lease>,
}

#[derive(Default)]
pub(super) struct Captures {
    /// Those that the framework has begun and not ended.
    announced: usize,
    /// Those that were found by asking the driver. They may have ended.
    found: Vec<Found>,
}

#[derive(Clone)]
struct Found {
    id: u64,
    pool: Weak<Mutex<Contents>>,
    stream: RawQueue,
    /// Keeps the stream alive.
    _owner: Arc<dyn Send + Sync>,
}

impl Captures {
    #[inline]
    pub(super) fn any_announced(&self) -> bool {
        self.announced > 0
    }
}

impl GraphPool {
    pub(super) fn queue(&self, cache: &StreamCache, stream: u64) -> Result<Queue> {
        if let Some(known) = self.0.lock().queues.get(&stream) {
            return Ok(known.clone());
        }
        let new = cache.keyed_queue(true)?;
        Ok(self.0.lock().queues.entry(stream).or_insert(new).clone())
    }

    pub(super) fn hold(&self, lease: Lease) {
        self.0.lock().held.push(lease);
    }
}

impl StreamCache {
    /// Announces a capture that is about to begin. Until it has ended, nothing waits for the device.
    ///
    /// *May block* while another thread does.
    pub fn begin_capture(&self) -> Result<()> {
        Wait::forever().until(|| {
            self.context.shared().process.check()?;
            let mut state = self.state.lock();
            let is_free = state.waiters == 0;
            state.captures.announced += usize::from(is_free);
            Ok(is_free)
        })
    }

    /// Ends what `begin_capture` began. `pool` keeps the older blocks of its streams that were freed
    /// meanwhile, since its graph may use them.
    ///
    /// *Non-blocking.*
    pub fn end_capture(&self, pool: &GraphPool) {
        if crate::process::is_forked() {
            return;
        }
        self.forget_ended_captures();
        let streams: Vec<_> = pool.0.lock().queues.keys().copied().collect();
        let mut state = self.state.lock();
        state.captures.announced = state.captures.announced.saturating_sub(1);
        for block in &mut state.deferred {
            if !block.is_private && streams.contains(&block.stream) {
                block.heir.get_or_insert_with(|| pool.clone());
            }
        }
    }

    /// For a framework that announces no capture: asks the driver whether `stream` is in one, and
    /// returns a pool that lasts as long as that capture's graph and its launches.
    ///
    /// *Non-blocking.*
    ///
    /// # Safety
    /// `stream` is a queue of this context, and lives as long as `owner` does.
    pub unsafe fn pool_of_capture(
        &self,
        stream: RawQueue,
        owner: &Arc<impl Send + Sync + 'static>,
    ) -> Result<Option<GraphPool>> {
        // SAFETY: the caller's promise.
        let Capturing::Into(id) = unsafe { self.capture_of(stream) }? else {
            return Ok(None);
        };
        let known = |found: &[Found]| found.iter().find(|it| it.id == id)?.pool.upgrade();
        if let Some(pool) = known(&self.state.lock().captures.found) {
            return Ok(Some(GraphPool(pool)));
        }
        self.forget_ended_captures();
        let (shared, pool) = (self.context.shared(), GraphPool::default());
        let _child = shared.admit()?;
        // SAFETY: `_child` is held, and the stream is capturing.
        unsafe {
            shared.call("attach_to_capture", Subject::Context, |it| {
                it.attach_to_capture(stream, Box::new(pool.clone()))
            })
        }?;
        self.state.lock().captures.found.push(Found {
            id,
            pool: Arc::downgrade(&pool.0),
            stream,
            _owner: owner.clone(),
        });
        Ok(Some(pool))
    }

    /// Whether a capture that the cache knows of is open.
    ///
    /// *Non-blocking.*
    pub fn is_capturing(&self) -> bool {
        if crate::process::is_forked() {
            return false;
        }
        self.forget_ended_captures();
        let captures = &self.state.lock().captures;
        captures.any_announced() || !captures.found.is_empty()
    }

    /// The owners are user code, so `ended` holds them until the lock has been let go.
    fn forget_ended_captures(&self) {
        let mut ended = self.state.lock().captures.found.clone();
        // SAFETY: each has its stream's owner.
        ended.retain(|it| unsafe { self.capture_of(it.stream) } != Ok(Capturing::Into(it.id)));
        let is_open = |found: &Found| ended.iter().all(|it| it.id != found.id);
        self.state.lock().captures.found.retain(is_open);
    }

    /// # Safety
    /// `stream` is a live queue of this context.
    unsafe fn capture_of(&self, stream: RawQueue) -> Result<Capturing> {
        let shared = self.context.shared();
        if !shared.info.graphs {
            return Ok(Capturing::No);
        }
        let _child = shared.admit()?;
        // SAFETY: `_child` is held, and the caller vouches for the stream.
        unsafe { shared.call_untracked(|it| it.capture_of(stream)) }
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").finish_non_exhaustive()
    }
}
