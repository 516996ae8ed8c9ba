//! Work that crosses contexts, as CUDA allows. The core does none, so only the stand-in calls this.

use gpu_tether::backend::{DriverResult, MemoryKind, RawFence, RawQueue, Region};

use crate::command::{self, Command};
use crate::{Call, Mock};

#[doc(hidden)]
impl Mock {
    /// Enqueues a copy from the first end to the second, each of any context of this driver.
    ///
    /// *Non-blocking*, unless the queue is full or another thread stalls bystanders.
    pub fn copy_across(
        &self,
        queue: RawQueue,
        ends: [(&Self, MemoryKind, Region); 2],
    ) -> DriverResult {
        self.port.call(Call::Copy).on(queue).run(|state| {
            let lane = state.lane(self.port.context, queue)?;
            let [from, to] = ends.map(|(owner, kind, region)| {
                state.memory.resolve(owner.port.context, kind, region)
            });
            let named = Command::Copy(ends.map(|(_, kind, region)| (kind, region)));
            state.issue(lane, &named, command::copy(from?, to?)?)
        })
    }

    /// Makes a queue wait for a fence of `owner`, which is any context of this driver.
    ///
    /// *Non-blocking*, unless the queue is full or another thread stalls bystanders.
    pub fn wait_across(&self, queue: RawQueue, owner: &Self, fence: RawFence) -> DriverResult {
        self.port.call(Call::WaitForFence).on(queue).run(|state| {
            let lane = state.lane(self.port.context, queue)?;
            state.outside_capture(lane)?;
            state.order_after(lane, owner.port.context, fence)
        })
    }
}
