//! What a read costs the host when very many queues have one pending on the same buffer.

use anyhow::{Result, ensure};

use super::null::Null;
use super::row::{Row, Target::AtMost, interleave, ns_each};
use super::sheet::Sheet;

const BATCH: usize = 10_000;
/// Few enough that no queue checks its backlog, which would find its reads finished.
const TURNS: usize = 9;

pub fn rows(sheet: &mut Sheet) {
    let name = "host: a read of a buffer that 10,000 queues are reading / 100";
    sheet.row(name, || {
        let times = interleave(TURNS, [&mut readers(10_000)?, &mut readers(100)?])?;
        Row::new(times, "ns", AtMost(3.0))
    });
}

/// The queues read in turn. Nothing runs the context's maintenance, so no read is seen to finish.
fn readers(count: usize) -> Result<impl FnMut() -> Result<f64>> {
    let (context, maintenance) = Null::builder().build_host_driven()?;
    let buffer = context.queue()?.alloc::<u8>(1024)?;
    let queues = (0..count).map(|_| context.queue());
    let (queues, mut reads) = (queues.collect::<Result<Vec<_>, _>>()?, 0);
    Ok(move || {
        let _kept = &maintenance;
        let each = ns_each(BATCH, || {
            for queue in queues.iter().cycle().take(BATCH) {
                queue.submit(&buffer, |_, _| Ok(()))?;
            }
            Ok(())
        })?;
        reads += BATCH;
        let pending = context.stats()?.pending_submissions;
        ensure!(pending == reads, "{pending} of {reads} reads are pending");
        Ok(each)
    })
}
