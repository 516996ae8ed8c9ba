//! The way back of a dropped block, which takes no lock and allocates nothing (R1).

use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::{mem, ptr};

use super::shelf::Block;

/// A stack that any thread pushes on, and that is only ever emptied whole.
#[derive(Default)]
pub struct Inbox(AtomicPtr<Block>);

impl Inbox {
    pub fn push(&self, block: Box<Block>) {
        let block = Box::into_raw(block);
        _ = self.0.fetch_update(SeqCst, SeqCst, |next| {
            // SAFETY: the block is this thread's until the exchange succeeds.
            unsafe { *(*block).next.get_mut() = next };
            Some(block)
        });
    }

    /// Hands over every block, oldest first.
    pub fn drain(&self, mut receive: impl FnMut(Box<Block>)) {
        if self.0.load(SeqCst).is_null() {
            return;
        }
        let (mut newer, mut next) = (ptr::null_mut(), self.0.swap(ptr::null_mut(), SeqCst));
        // SAFETY: `push` gave up these boxes, and the swap made the whole chain this thread's.
        unsafe {
            while !next.is_null() {
                let older = mem::replace((*next).next.get_mut(), newer);
                (newer, next) = (next, older);
            }
            while !newer.is_null() {
                let mut block = Box::from_raw(newer);
                newer = *block.next.get_mut();
                receive(block);
            }
        }
    }
}
