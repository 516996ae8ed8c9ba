//! Pages move on the CPU backend, with Linux as the witness.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use gpu_tether::{Buffer, Queue, Result};
use gpu_tether_tests::rigs::cpu;

const PAGE: usize = 2 << 20;
const WORDS: usize = PAGE / size_of::<u32>();

/// Where the backend's file is mapped, by the offset of each smallest page in it.
fn addresses_of_pages() -> BTreeMap<usize, Vec<usize>> {
    let (maps, mut pages) = (fs::read_to_string("/proc/self/maps"), BTreeMap::new());
    for line in (maps.unwrap().lines()).filter(|it| it.contains("memfd:cpu-pages")) {
        let fields: Vec<_> = line.split(' ').collect();
        let (start, end) = fields[0].split_once('-').unwrap();
        let [start, end, offset] =
            [start, end, fields[2]].map(|it| usize::from_str_radix(it, 16).unwrap());
        for address in (start..end).step_by(PAGE) {
            let places: &mut Vec<_> = pages.entry(offset + address - start).or_default();
            places.push(address);
        }
    }
    pages
}

fn filled(queue: &Queue, pages: usize, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = queue.alloc(pages * WORDS)?;
    queue.fill(&mut buffer, value)?;
    Ok(buffer)
}

#[test]
fn a_page_moves_under_pending_work_and_every_buffer_keeps_its_data() -> Result<()> {
    let rig = cpu::devices()?.remove(0).rig;
    let context = rig.open()?.budget(8 * PAGE).build()?;
    let (queue, kernels) = (context.queue()?, rig.kernels(&context)?);
    let [left, wall, right, mut copy] = [1, 2, 3, 4].map(|it| filled(&queue, 2, it).unwrap());
    let before = addresses_of_pages();

    // The budget is spent, and a wall parts the two gaps. Only a move makes room for four pages.
    let gate = kernels.hold(&queue)?;
    queue.copy(&left, &mut copy)?;
    drop((left, right));
    let joined = filled(&queue, 4, 5)?;
    let during = addresses_of_pages();
    assert!(during.keys().eq(before.keys()), "a page was made or lost");
    let twice = during.values().filter(|places| places.len() == 2).count();
    assert!(twice >= 2, "{during:x?}");
    gate.open();

    for (buffer, value) in [(&copy, 1), (&wall, 2), (&joined, 5)] {
        let words = queue.download(buffer)?.wait()?;
        assert!(words.iter().all(|&word| word == value), "not all {value}");
    }
    drop((copy, wall, joined, gate, kernels, queue));
    context.close(Duration::from_secs(60))?;
    assert_eq!(addresses_of_pages(), BTreeMap::new());
    Ok(())
}
