//! Our pool and the other ways to allocate on a GPU, behind one call that allocates and frees.

use std::hint::black_box;
use std::ptr;

use anyhow::Result;
use gpu_tether_cuda::cudarc::driver::{CudaContext, result, sys};

use super::super::super::cost::pytorch::Mode;
use super::super::sheet::Sheet;
use super::Gpu;
use super::torch::Torch;

pub const THREADS: usize = 16;
const BYTES: usize = 1024;

/// Allocates and frees on the queue of the thread that it is given, as often as it is told.
type Pairs<'a> = Box<dyn Fn(usize, usize) -> Result<()> + Sync + 'a>;

pub struct Allocator<'a> {
    pub name: &'static str,
    pub pairs: Pairs<'a>,
}

/// Ours, and then every peer that this machine has.
pub fn all<'a>(
    gpu: &'a Gpu,
    torch: Option<&'a Torch>,
    sheet: &mut Sheet,
) -> Result<Vec<Allocator<'a>>> {
    let mut all = vec![("gpu-tether", ours(gpu)?)];
    if has_memory_pools()? {
        raise_release_threshold()?;
        all.extend([
            ("cuMemAllocAsync", driver_pool(gpu)?),
            ("CudaSlice", cuda_slice(gpu)?),
        ]);
    } else {
        sheet.leave_out(
            "cuMemAllocAsync and CudaSlice",
            "the driver has no memory pools",
        );
    }
    if let Some(torch) = torch {
        all.push(("PyTorch", pytorch(gpu, torch)?));
    }
    Ok(all
        .into_iter()
        .map(|(name, pairs)| Allocator { name, pairs })
        .collect())
}

fn for_each_thread<T>(make: impl Fn() -> Result<T>) -> Result<Vec<T>> {
    (0..THREADS).map(|_| make()).collect()
}

fn ours(gpu: &Gpu) -> Result<Pairs<'_>> {
    let queues = for_each_thread(|| Ok(gpu.context.queue()?))?;
    Ok(Box::new(move |thread, count| {
        let queue = &queues[thread];
        for _ in 0..count {
            black_box(&queue.alloc::<u8>(black_box(BYTES))?);
        }
        Ok(())
    }))
}

fn has_memory_pools() -> Result<bool> {
    let (device, attribute) = (
        result::device::get(0)?,
        sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
    );
    // SAFETY: the device exists. A driver that does not know the attribute refuses it.
    Ok(unsafe { result::device::get_attribute(device, attribute) }.is_ok_and(|value| value != 0))
}

/// At its default of zero, the driver's pool gives its memory back at every synchronization.
fn raise_release_threshold() -> Result<()> {
    let (mut threshold, attribute) = (
        u64::MAX,
        sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
    );
    // SAFETY: the device exists, and this attribute is a `u64`.
    unsafe {
        let pool = result::device::get_default_mem_pool(result::device::get(0)?)?;
        Ok(result::mem_pool::set_attribute(
            pool,
            attribute,
            ptr::from_mut(&mut threshold).cast(),
        )?)
    }
}

fn driver_pool(gpu: &Gpu) -> Result<Pairs<'_>> {
    let streams = for_each_thread(|| gpu.stream())?;
    Ok(Box::new(move |thread, count| {
        let stream = streams[thread].handle;
        // SAFETY: the stream is live, and the memory is freed once and never used.
        let pair = || unsafe { result::free_async(result::malloc_async(stream, BYTES)?, stream) };
        gpu.current(|| Ok((0..count).try_for_each(|_| pair())?))
    }))
}

fn cuda_slice(gpu: &Gpu) -> Result<Pairs<'_>> {
    let streams = gpu.current(|| {
        let context = CudaContext::new(0)?;
        for_each_thread(|| Ok(context.new_stream()?))
    })?;
    Ok(Box::new(move |thread, count| {
        // SAFETY: the slice is never read.
        let pair = || unsafe { streams[thread].alloc::<u8>(BYTES) }.map(drop);
        gpu.current(|| Ok((0..count).try_for_each(|_| pair())?))
    }))
}

fn pytorch<'a>(gpu: &'a Gpu, torch: &'a Torch) -> Result<Pairs<'a>> {
    let streams = for_each_thread(|| gpu.stream())?;
    // PyTorch files its cache by stream, so the cache must go before the streams do.
    let cache = (torch.cache(Mode::Default)?, streams);
    Ok(Box::new(move |thread, count| {
        let (cache, streams) = &cache;
        gpu.current(|| (0..count).try_for_each(|_| cache.alloc(BYTES, &streams[thread]).map(drop)))
    }))
}
