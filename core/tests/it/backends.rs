//! Backends that describe themselves differently from any profile of the mock.

use gpu_tether::backend::{
    Backend, DeviceWait, DriverResult, Info, Pages, RawFence, RawQueue, Region, Segments, Severity,
    Windows,
};
use gpu_tether_mock::{Device, Mock};

/// With this name, a [`Bare`] offers neither pages nor segments.
pub const NO_MEMORY: &str = "no memory";
/// With this name, it offers a wait for the device, which panics.
pub const PANICS_IN_WAIT: &str = "panics in its wait";

/// The mock under another description, with no optional trait but those for memory.
pub struct Bare(Mock, Info);

impl Bare {
    pub fn new(device: &Device, describe: impl FnOnce(&mut Info)) -> Self {
        let mock = device.open();
        let mut info = mock.info();
        info.windows = mock.windows().is_some();
        describe(&mut info);
        Self(mock, info)
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> DriverResult<$result> {
            // SAFETY: the caller's promises pass on unchanged.
            unsafe { self.0.$name($($argument),*) }
        }
    )*};
}

// SAFETY: the mock keeps the trait's conditions.
unsafe impl Backend for Bare {
    fn info(&self) -> Info {
        self.1.clone()
    }

    fn create_queue(&self) -> DriverResult<RawQueue> {
        self.0.create_queue()
    }

    fn segments(&self) -> Option<&dyn Segments> {
        (self.1.name != NO_MEMORY).then_some(&self.0)
    }

    fn pages(&self) -> Option<&dyn Pages> {
        (self.1.name != NO_MEMORY).then_some(&self.0)
    }

    fn windows(&self) -> Option<&dyn Windows> {
        self.1.windows.then_some(&self.0)
    }

    fn device_wait(&self) -> Option<&dyn DeviceWait> {
        (self.1.name == PANICS_IN_WAIT).then_some(self)
    }

    /// Says only that the work has ended, as `clFinish` may.
    unsafe fn quiesce(&self, queue: RawQueue) -> DriverResult {
        // SAFETY: the caller's promises pass on unchanged.
        match unsafe { self.0.quiesce(queue) } {
            Err(error) if error.severity() == Severity::Fatal => Ok(()),
            ended => ended,
        }
    }

    forward! {
        release_queue(queue: RawQueue) -> ();
        record_fence(queue: RawQueue) -> RawFence;
        query_fence(fence: RawFence) -> bool;
        wait_for_fence(queue: RawQueue, fence: RawFence) -> ();
        release_fence(fence: RawFence) -> ();
        upload(queue: RawQueue, source: *const u8, destination: Region) -> ();
        download(queue: RawQueue, source: Region, destination: *mut u8) -> ();
        copy(queue: RawQueue, source: Region, destination: Region) -> ();
        fill(queue: RawQueue, destination: Region, pattern: &[u8]) -> ();
        release_context() -> ();
    }
}

// SAFETY: it never claims that the device is idle.
unsafe impl DeviceWait for Bare {
    unsafe fn wait_for_device(&self) -> DriverResult {
        panic!("a bug in the backend")
    }
}
