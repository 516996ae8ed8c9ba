//! The thread that holds a pool to its bounds with no call from the user (R10), and that ends it.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use gpu_tether::Context;
use gpu_tether::backend::check_process;

use super::pool::Pool;
use super::shelf::Block;

/// How often the thread looks while buffers are being dropped, so that no drop has to wake it.
const BUSY_PERIOD: Duration = Duration::from_millis(20);

static POOLS: Mutex<Vec<Weak<Pool>>> = Mutex::new(Vec::new());
/// The default pool of each `cl_context`, for as long as an allocator or a buffer holds it.
static DEFAULTS: Mutex<BTreeMap<usize, Weak<Keeper>>> = Mutex::new(BTreeMap::new());

/// Shared by an allocator and its live buffers. Dropping it is free, and ends the thread.
pub struct Keeper {
    pub pool: Arc<Pool>,
    /// Until it is closed, this keeps the native handle from coming to mean another context.
    pub context: Context,
    signs: Arc<Signs>,
    thread: Thread,
}

#[derive(Default)]
struct Signs {
    /// Set before the thread looks at the inbox, so a push is either seen or wakes it.
    may_sleep: AtomicBool,
    has_ended: AtomicBool,
}

impl Keeper {
    pub fn start(pool: Pool, context: Context) -> io::Result<Self> {
        let (pool, signs) = (Arc::new(pool), Arc::<Signs>::default());
        let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
        pools.retain(|it| it.strong_count() > 0);
        pools.push(Arc::downgrade(&pool));
        drop(pools);
        let shared = (pool.clone(), signs.clone());
        let builder = thread::Builder::new().name("gpu-tether-keep".into());
        let thread = builder.spawn(move || keep(&shared.0, &shared.1))?;
        Ok(Self {
            pool,
            context,
            signs,
            thread: thread.thread().clone(),
        })
    }

    pub fn default_of(handle: usize) -> Option<Arc<Self>> {
        let defaults = DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner);
        defaults
            .get(&handle)?
            .upgrade()
            .filter(|it| !it.pool.is_closed())
    }

    /// Makes this the default, unless another is, and returns the one that is.
    pub fn into_default(self: Arc<Self>, handle: usize) -> Arc<Self> {
        let mut defaults = DEFAULTS.lock().unwrap_or_else(PoisonError::into_inner);
        defaults.retain(|_, it| it.upgrade().is_some_and(|it| !it.pool.is_closed()));
        defaults
            .get(&handle)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                defaults.insert(handle, Arc::downgrade(&self));
                self
            })
    }

    /// Takes a block back. As free as a drop (R1).
    pub fn receive(&self, block: Box<Block>) {
        self.pool.inbox.push(block);
        if self.signs.may_sleep.load(SeqCst) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        self.signs.may_sleep.store(false, SeqCst);
        self.thread.unpark();
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.signs.has_ended.store(true, SeqCst);
        self.thread.unpark();
    }
}

fn keep(pool: &Pool, signs: &Signs) {
    let mut seen = 0;
    while !signs.has_ended.load(SeqCst) && check_process().is_ok() {
        signs.may_sleep.store(true, SeqCst);
        let (drops, expiry) = pool.shed(0);
        if std::mem::replace(&mut seen, drops) != drops {
            signs.may_sleep.store(false, SeqCst);
            thread::park_timeout(BUSY_PERIOD);
        } else if let Some(expiry) = expiry {
            thread::park_timeout(expiry.saturating_duration_since(Instant::now()));
        } else if signs.may_sleep.load(SeqCst) && !signs.has_ended.load(SeqCst) {
            // A wake-up may have been used up inside the driver, hence the second look.
            thread::park();
        }
    }
    pool.close();
}

/// Gives back the idle buffers of every pool, for one that the driver has refused.
pub fn trim_all() {
    let pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    for pool in pools.iter().filter_map(Weak::upgrade) {
        pool.trim();
    }
}
