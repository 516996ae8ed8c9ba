//! Copies that reach another context's memory. They are ordered and judged like any other work.

use gpu_tether::backend::MemoryKind::Device;

use crate::code::{INVALID_VALUE, Outcome, refuse, require};
use crate::driver::device;
use crate::lane::Lane;
use crate::memory::{life_of, resolve};
use crate::pages;
use crate::stream::enqueue;

/// Whether `address` is memory of another device's context, pinned or not.
pub(crate) fn is_abroad(lane: &Lane, address: usize) -> bool {
    life_of(address).is_some_and(|life| life.ordinal != lane.life.ordinal)
}

/// An ordinary copy reaches any plain allocation, but only those pages that let its device in.
pub(crate) fn copy_if_allowed(lane: &Lane, to: usize, from: usize, bytes: usize) -> Outcome {
    let is_shut = |address| {
        let is_page = pages::owner_of(address).is_some_and(|(kind, _)| kind == Device);
        is_page && is_abroad(lane, address) && !pages::admits_peer(address, bytes)
    };
    if is_shut(to) || is_shut(from) {
        return refuse(INVALID_VALUE);
    }
    copy(lane, to, from, bytes)
}

fn copy(lane: &Lane, to: usize, from: usize, bytes: usize) -> Outcome {
    let (source, destination) = (resolve(from, bytes)?, resolve(to, bytes)?);
    let Some((sender, receiver)) = life_of(from).zip(life_of(to)) else {
        return require(false, "the memory was freed during the call");
    };
    let ends = [
        (&sender.mock, source.0, source.1),
        (&receiver.mock, destination.0, destination.1),
    ];
    Ok(lane.life.mock.copy_across(lane.queue, ends)?)
}

exports! {
    fn cuDeviceCanAccessPeer(can: &mut i32, ordinal: i32, peer: i32) {
        device(ordinal).and(device(peer)).map(|_| *can = (ordinal != peer).into())
    }

    fn cuMemcpyPeerAsync(to: usize, to_context: usize, from: usize, from_context: usize, bytes: usize, stream: usize) {
        let owns = |context, address| life_of(address).is_some_and(|life| life.handle == context);
        require(owns(to_context, to) && owns(from_context, from), "the memory is not those contexts'")?;
        enqueue(stream, move |lane| copy(lane, to, from, bytes))
    }
}
