//! A trace in the plainest form, which any allocator can replay at the same cost.

use anyhow::Result;
use gpu_tether_conformance::trace::{self, Trace};

use super::super::cell::TRACES;
use super::row::ns_each;

/// For each of the recorded traces, in their order: its name, and whether it repeats the same sizes.
const RECORDED: [(&str, bool); TRACES.len()] =
    [("ResNet-50", true), ("GPT-2", false), ("Llama", false)];

#[derive(Clone, Copy)]
enum Step {
    Alloc { buffer: u32, bytes: usize },
    Free { buffer: u32 },
}

pub struct Script {
    pub name: String,
    pub trace: Trace,
    /// Every buffer is freed by the end.
    steps: Vec<Step>,
    /// Buffer numbers are below this. They are reused, so that the table of buffers stays in cache.
    slots: usize,
    pub has_fixed_shapes: bool,
}

impl Script {
    pub fn recorded() -> Result<Vec<Self>> {
        let script = |((_, contents), (name, has_fixed_shapes)): (&(_, &[u8]), _)| {
            Ok(Self::new(name, trace::read(contents)?, has_fixed_shapes))
        };
        TRACES.iter().zip(RECORDED).map(script).collect()
    }

    fn new(name: &str, trace: Trace, has_fixed_shapes: bool) -> Self {
        let mut live = std::collections::BTreeMap::new();
        let (mut steps, mut vacant) = (Vec::new(), Vec::new());
        let mut slots = 0;
        for (id, bytes) in trace.iter() {
            if let Some(bytes) = bytes {
                let buffer = vacant.pop().unwrap_or(slots);
                slots = slots.max(buffer + 1);
                live.insert(id, buffer);
                steps.push(Step::Alloc { buffer, bytes });
            } else if let Some(buffer) = live.remove(&id) {
                vacant.push(buffer);
                steps.push(Step::Free { buffer });
            }
        }
        steps.extend(live.into_values().map(|buffer| Step::Free { buffer }));
        Self {
            name: name.into(),
            trace,
            steps,
            slots: slots as usize,
            has_fixed_shapes,
        }
    }

    pub fn pairs(&self) -> usize {
        self.steps.len() / 2
    }

    /// An empty place for each buffer.
    fn table<T>(&self) -> Vec<Option<T>> {
        (0..self.slots).map(|_| None).collect()
    }

    /// Replays the script, and returns the nanoseconds for each allocation with its free.
    #[inline]
    pub fn time<T>(
        &self,
        mut alloc: impl FnMut(usize) -> Result<T>,
        mut free: impl FnMut(T),
    ) -> Result<f64> {
        let mut buffers = self.table();
        ns_each(self.pairs(), || {
            for &step in &self.steps {
                match step {
                    Step::Alloc { buffer, bytes } => buffers[buffer as usize] = Some(alloc(bytes)?),
                    Step::Free { buffer } => buffers[buffer as usize]
                        .take()
                        .into_iter()
                        .for_each(&mut free),
                }
            }
            Ok(())
        })
    }
}
