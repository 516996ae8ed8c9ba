//! Virtual memory, its fallback, and the transfers on both.

use anyhow::Result;
use gpu_tether::backend::{Backend, MemoryKind, Pages, Scheme};
use gpu_tether::{Context, Error};
use gpu_tether_conformance::Rig;
use gpu_tether_cuda::{Cuda, Options};

use crate::child::Driver::{Recent, With};
use crate::stand_in::{PATIENCE, calls, close, fail_next, open, rig, verdict};

const PAGES: Scheme = Scheme::Pages(2 << 20);
const PLAIN: Scheme = Scheme::Segments;

/// Checks which scheme each kind got, and moves several pages' worth of data through both.
fn assert_works_on(options: Options, device: Scheme, host: Scheme) -> Result<()> {
    let context = Context::new(options.open(0)?)?;
    assert_eq!(context.info().device.scheme, device);
    assert_eq!(context.info().host.scheme, host);
    {
        let queue = context.queue()?;
        let words: Vec<u32> = (0..1_300_000).collect();
        let (first, mut second) = (queue.upload(&words)?, queue.alloc::<u32>(words.len())?);
        queue.copy(&first, &mut second)?;
        assert!(queue.download(&second)?.wait()? == words);
    }
    close(&context)?;
    assert_eq!(calls(c"cuMemAlloc_v2") > 0, device == PLAIN);
    assert_eq!(calls(c"cuMemHostAlloc") > 0, host == PLAIN);
    verdict()
}

on_stand_in! {
    fn both_kinds_use_pages_where_they_can(Recent) {
        assert_works_on(Cuda::options(), PAGES, PAGES)?;
    }

    fn plain_allocations_can_be_forced(Recent) {
        assert_works_on(Cuda::options().plain_allocations(true), PLAIN, PLAIN)?;
    }

    fn without_virtual_memory_both_kinds_fall_back(With("no-pages")) {
        assert_works_on(Cuda::options(), PLAIN, PLAIN)?;
    }

    fn pages_that_are_advertised_with_no_addresses_fall_back(With("no-addresses")) {
        assert_works_on(Cuda::options(), PLAIN, PLAIN)?;
    }

    fn device_pages_are_chosen_only_if_each_step_of_a_trial_works(Recent) {
        gpu_tether_cuda::devices()?;
        for function in [c"cuMemAddressReserve", c"cuMemCreate", c"cuMemMap", c"cuMemSetAccess"] {
            fail_next(function, 801);
            let info = Cuda::open(0)?.info();
            assert_eq!((info.device.scheme, info.host.scheme), (PLAIN, PAGES), "{function:?}");
            verdict()?;
        }
    }

    fn a_device_that_is_full_when_it_is_opened_still_gets_pages(Recent) {
        gpu_tether_cuda::devices()?;
        fail_next(c"cuMemCreate", 2);
        assert_eq!(Cuda::open(0)?.info().device.scheme, PAGES);
        verdict()?;
    }

    fn buffers_are_aligned_for_textures_and_pinned_ones_start_initialized(Recent) {
        for plain in [false, true] {
            let context = Context::new(Cuda::options().plain_allocations(plain).open(0)?)?;
            {
                let queue = context.queue()?;
                let small = [queue.alloc::<u8>(1)?, queue.alloc(257)?, queue.alloc(1)?];
                assert_eq!(small.each_ref().map(|it| it.region().address % 512), [0; 3]);
                assert!(queue.alloc_host::<u8>(5 << 20)?.read()?.iter().all(|&byte| byte == 0));
            }
            close(&context)?;
        }
        verdict()?;
    }

    fn a_pinned_page_keeps_its_contents_at_a_second_address(Recent) {
        let (cuda, kind, size) = (Cuda::open(0)?, MemoryKind::Host, 4 << 20);
        // SAFETY: the page is read and written only where it is mapped, and all is undone in order.
        unsafe {
            let (first, page) = (cuda.reserve_range(kind, 2 * size)?, cuda.create_page(kind, size)?);
            cuda.map_page(kind, first, size, page)?;
            assert_eq!((first as *mut u8).replace(7), 0);
            cuda.map_page(kind, first + size, size, page)?;
            assert_eq!(((first + size) as *const u8).read(), 7);
            cuda.unmap_page(kind, first, size).and(cuda.unmap_page(kind, first + size, size))?;
            cuda.release_page(kind, page).and(cuda.release_range(kind, first, 2 * size))?;
        }
        drop(cuda);
        verdict()?;
    }

    fn without_host_pages_only_pinned_memory_falls_back(With("no-host-pages")) {
        assert_works_on(Cuda::options(), PAGES, PLAIN)?;
    }

    fn host_pages_that_are_advertised_but_refused_fall_back(With("numa-forbidden")) {
        assert_works_on(Cuda::options(), PAGES, PLAIN)?;
    }

    fn host_pages_are_found_in_a_driver_that_does_not_advertise_them(With("no-host-attributes")) {
        assert_works_on(Cuda::options(), PAGES, PAGES)?;
    }

    fn a_driver_from_before_host_pages_falls_back(With("no-host-attributes,no-host-pages")) {
        assert_works_on(Cuda::options(), PAGES, PLAIN)?;
    }

    fn a_page_whose_access_is_refused_is_unmapped_again(Recent, context: alone) {
        let queue = context.queue()?;
        fail_next(c"cuMemSetAccess", 1);
        assert!(matches!(queue.alloc::<u8>(1), Err(Error::Driver(e)) if e.call() == "cuMemSetAccess"));
        assert_eq!(queue.download(&queue.upload(&[7u8])?)?.wait()?, [7]);
    }

    fn pages_go_back_while_other_work_is_held(Recent, context: alone) {
        let (kernels, busy, queue) = (rig().kernels(context)?, context.queue()?, context.queue()?);
        let (_gate, before) = (kernels.hold(&busy)?, calls(c"cuMemRelease"));
        drop((queue.alloc::<u8>(8 << 20)?, queue.alloc_host::<u8>(8 << 20)?));
        context.trim(PATIENCE)?;
        assert!(calls(c"cuMemRelease") >= before + 8);
        assert!(!busy.event()?.poll()?);
    }

    fn a_request_that_other_contexts_leave_no_room_for_creates_no_page(Recent) {
        let (context, other) = (open()?, Context::new(Cuda::options().plain_allocations(true).open(0)?)?);
        {
            let (_theirs, queue) = (other.queue()?.alloc::<u8>(15 << 30)?, context.queue()?);
            let before = calls(c"cuMemCreate");
            assert!(matches!(queue.alloc::<u8>(2 << 30), Err(Error::OutOfMemory(_))));
            assert_eq!(calls(c"cuMemCreate"), before);
            queue.alloc::<u8>(512 << 20)?;
        }
        close(&context).and(close(&other))?;
        verdict()?;
    }

    fn an_integrated_devices_free_memory_is_no_limit(With("integrated")) {
        open()?.queue()?.alloc::<u8>(512 << 20)?;
    }

    fn a_driver_that_will_not_say_what_is_free_still_allocates(Recent) {
        let queue = open()?.queue()?;
        fail_next(c"cuMemGetInfo_v2", 801);
        queue.alloc::<u8>(512 << 20)?;
        assert!(calls(c"cuMemGetInfo_v2") > 0);
    }

    fn events_are_recycled_and_their_spares_are_bounded(Recent) {
        let cuda = Cuda::open(0)?;
        let queue = cuda.create_queue()?;
        // SAFETY: each handle is released once, after its work and its children.
        unsafe {
            for created in [1500, 1500 + (1500 - 1024)] {
                let fences = (0..1500).map(|_| {
                    let fence = cuda.record_fence(queue)?;
                    while !cuda.query_fence(fence)? {}
                    Ok(fence)
                });
                for fence in fences.collect::<Result<Vec<_>>>()? {
                    cuda.release_fence(fence)?;
                }
                assert_eq!(calls(c"cuEventCreate"), created);
                assert_eq!(calls(c"cuEventDestroy_v2"), created - 1024);
            }
            cuda.release_queue(queue)?;
            cuda.release_context()?;
        }
        verdict()?;
    }
}
