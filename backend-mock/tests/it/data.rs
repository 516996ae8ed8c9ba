//! The device holds real bytes, sparsely, and pinned memory is real.

use gpu_tether::Arg;
use gpu_tether_mock::{Builder, Profile};
use proptest::prelude::*;

use crate::raw::{DEVICE, HOST, PAGE, Raw, arg, at, part};

fn poke(address: usize, value: u32) {
    // SAFETY: the tests pass aligned, mapped pinned memory, on the only thread that runs work.
    unsafe { (address as *mut u32).write_volatile(value) };
}

fn peek(address: usize) -> u32 {
    // SAFETY: as in `poke`.
    unsafe { (address as *const u32).read_volatile() }
}

#[test]
fn a_copy_reads_its_source_when_it_runs() {
    let raw = Raw::new(Profile::Cuda);
    for pinned in [
        raw.create_segment(HOST, 8).unwrap().address,
        raw.mapped(HOST, 1, PAGE).0,
    ] {
        let (queue, (_, buffer)) = (raw.queue(), raw.buffer(4));
        poke(pinned, 1);
        raw.upload(queue, pinned, buffer).unwrap();
        raw.download(queue, buffer, pinned + 4).unwrap();
        poke(pinned, 2);
        assert_eq!(peek(pinned + 4), 0);
        assert!(raw.done(raw.fence(queue)));
        assert_eq!(peek(pinned + 4), 2);
    }
}

#[test]
fn a_pinned_page_is_the_same_memory_at_two_addresses() {
    let raw = Raw::new(Profile::Cuda);
    let (first, pages) = raw.mapped(HOST, 1, PAGE);
    let second = raw.reserve_range(HOST, 2 * PAGE).unwrap() + PAGE;
    assert_eq!((first % PAGE, second % PAGE), (0, 0));
    raw.map_page(HOST, second, PAGE, pages[0]).unwrap();
    poke(first + 8, 42);
    raw.unmap_page(HOST, first, PAGE).unwrap();
    assert_eq!(peek(second + 8), 42);

    // The file's page comes back empty, so the operating system had its memory back.
    raw.unmap_page(HOST, second, PAGE).unwrap();
    raw.release_page(HOST, pages[0]).unwrap();
    assert_eq!(peek(raw.mapped(HOST, 1, PAGE).0 + 8), 0);
}

#[test]
fn a_device_can_be_larger_than_any_host() {
    const LEN: usize = 1 << 46;
    let raw = Raw::new(Builder::new(Profile::CudaSegments).memory(2 * LEN));
    let (queue, (_, from), (_, to)) = (raw.queue(), raw.buffer(LEN), raw.buffer(LEN));
    raw.fill(queue, from, &[1, 2]).unwrap();
    let args = [arg(from, true), Arg::bytes(&[9])];
    raw.launch(queue, None, &args, |kernel| {
        kernel.set(0, LEN - 2, kernel.value::<u8>(1))
    })
    .unwrap();
    raw.copy(queue, from, to).unwrap();
    assert_eq!(raw.contents(queue, part(to, LEN - 4, 4)), [1, 2, 9, 2]);
    assert_eq!(raw.device.counters().peak_device_bytes, 2 * LEN);
}

#[test]
fn an_upload_crosses_pages_of_both_kinds() {
    let raw = Raw::new(Builder::new(Profile::Cuda).page_size(64 << 10));
    let (queue, words) = (raw.queue(), 40_000);
    let (pinned, device) = (
        raw.mapped(HOST, 3, 64 << 10).0 + 4,
        raw.mapped(DEVICE, 3, 64 << 10).0 + 9,
    );
    (0..words).for_each(|i| poke(pinned + 4 * i, i as u32));
    raw.upload(queue, pinned, at(device, 4 * words)).unwrap();
    let expected: Vec<u8> = (0..words as u32).flat_map(u32::to_ne_bytes).collect();
    assert!(raw.contents(queue, at(device, 4 * words)) == expected);
}

proptest! {
    #[test]
    fn device_memory_behaves_as_an_array_of_bytes(
        page_size in prop::sample::select(vec![2usize, 16, 256]),
        steps in prop::collection::vec((0..3, 0..128usize, 0..128usize, 1..60usize, any::<[u8; 4]>()), 1..40),
    ) {
        let raw = Raw::new(Builder::new(Profile::Cuda).page_size(page_size));
        let (queue, base) = (raw.queue(), raw.mapped(DEVICE, 256 / page_size, page_size).0);
        let mut model = [0xCDu8; 256];
        for (step, a, b, len, word) in steps {
            if step == 0 {
                let (a, len) = (a & !3, len.next_multiple_of(4));
                raw.fill(queue, at(base + a, len), &word).unwrap();
                (0..len).for_each(|i| model[a + i] = word[i % 4]);
            } else if step == 1 && a.abs_diff(b) >= len {
                raw.copy(queue, at(base + a, len), at(base + b, len)).unwrap();
                model.copy_within(a..a + len, b);
            } else {
                let bytes: Vec<u8> = (0..len as u8).map(|i| i ^ word[0]).collect();
                model[a..a + len].copy_from_slice(&bytes);
                let args = [arg(at(base, 256), true)];
                raw.launch(queue, None, &args, move |kernel| kernel.write_at(0, a, &bytes)).unwrap();
            }
        }
        prop_assert_eq!(raw.contents(queue, at(base, 256)), model);
    }
}
