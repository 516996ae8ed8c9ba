//! The training traces on a `StreamCache`, used as PyTorch uses it. `--nocapture` prints the figures.

use std::collections::HashMap;

use gpu_tether::{Block, Context, GraphPool, Ownership, Queue, Result, StreamCache};
use gpu_tether_conformance::trace;
use gpu_tether_mock::{Builder, Completion, Device, ForeignQueue, Profile};

const RESNET: &[u8] = include_bytes!("../../traces/resnet50_train.csv.gz");
const GPT2: &[u8] = include_bytes!("../../traces/gpt2_varlen_train.csv.gz");
/// The bytes of a batch of images.
const BATCH: usize = 128 * 3 * 224 * 224 * 4;
/// How many allocations the host gets ahead of the device, which is about a step.
const LEAD: usize = 1000;
const MAIN: u64 = 0;
const SIDE: u64 = 1;

type Request = (usize, Option<usize>);

struct Training {
    device: Device,
    cache: &'static StreamCache,
    requests: Vec<Request>,
    tensors: HashMap<usize, Block>,
}

impl Training {
    /// Checks the ratio of peak reserved to peak live bytes that `run` leaves.
    fn check(name: &str, trace: &[u8], run: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let trace = trace::read(trace).unwrap();
        let habits = Builder::new(Profile::Cuda).memory(80 << 30);
        let device = habits.completion(Completion::Manual).build();
        let mut training = Self {
            cache: StreamCache::new(Context::builder(device.open()))?,
            requests: trace.iter().collect(),
            tensors: HashMap::new(),
            device,
        };
        run(&mut training)?;
        let stats = training.cache.context().stats()?;
        let ratio = stats.device.peak_reserved_bytes as f64 / trace.peak_live_bytes() as f64;
        println!("{name}: {ratio:.3}, {} calls", stats.driver_memory_calls);
        assert!(ratio <= 1.05, "{name}: {ratio}");
        assert_eq!(training.cache.usage()?.shortages, 0);
        Ok(())
    }

    /// If there is a `consumer`, batches are made on the side stream and recorded there.
    fn play(
        &mut self,
        requests: &[Request],
        (stream, pool): (u64, Option<&GraphPool>),
        consumer: Option<&Queue>,
    ) -> Result<()> {
        for (index, &(id, bytes)) in requests.iter().enumerate() {
            let replaced = match (bytes, consumer) {
                (None, _) => self.tensors.remove(&id),
                (Some(BATCH), Some(consumer)) => {
                    let mut batch = self.cache.alloc(BATCH, SIDE, None)?;
                    batch.record(consumer, false);
                    self.tensors.insert(id, batch)
                }
                (Some(bytes), _) => {
                    (self.tensors).insert(id, self.cache.alloc(bytes, stream, pool)?)
                }
            };
            replaced.into_iter().for_each(|it| self.cache.free(it));
            if index % (2 * LEAD) == 0 {
                self.device.finish();
            }
        }
        Ok(())
    }

    fn repeat(&mut self, times: usize, consumer: Option<&Queue>) -> Result<()> {
        let requests = self.requests.clone();
        for _ in 0..times {
            self.play(&requests, (MAIN, None), consumer)?;
            self.tensors.drain().for_each(|(_, it)| self.cache.free(it));
        }
        Ok(())
    }

    /// Where the least is live in the trace's third quarter.
    fn between_steps(&self) -> usize {
        let (mut sizes, mut live) = (HashMap::new(), 0);
        let levels = self.requests.iter().map(|&(id, bytes)| {
            match bytes {
                Some(bytes) => live += *sizes.entry(id).or_insert(bytes),
                None => live -= sizes[&id],
            }
            live
        });
        let quarter = self.requests.len() / 4;
        let levels = levels.enumerate().skip(2 * quarter).take(quarter);
        levels.min_by_key(|&(_, live)| live).unwrap().0
    }
}

#[test]
fn one_stream_reserves_little_more_than_is_live() -> Result<()> {
    Training::check("ResNet-50", RESNET, |it| it.repeat(1, None))
}

#[test]
fn so_do_shapes_that_change_with_each_step() -> Result<()> {
    Training::check("GPT-2", GPT2, |it| it.repeat(3, None))
}

#[test]
fn so_do_forty_steps_whose_batches_come_from_a_side_stream() -> Result<()> {
    Training::check("batches from a side stream", RESNET, |it| {
        assert!(it.requests.iter().any(|it| it.1 == Some(BATCH)));
        let (context, stream) = (it.cache.context(), ForeignQueue::new(it.cache.context())?);
        // SAFETY: the stream outlives the queue.
        let main = unsafe { context.adopt_queue(stream.raw(), Ownership::Borrowed) }?;
        it.repeat(5, Some(&main))
    })
}

#[test]
fn so_does_a_capture_after_a_warm_up() -> Result<()> {
    Training::check("captured", RESNET, |it| {
        let (requests, pool) = (it.requests.clone(), GraphPool::default());
        let (warm_up, captured) = requests.split_at(it.between_steps());
        it.play(warm_up, (SIDE, None), None)?;
        // As `torch.cuda.graph` does.
        it.cache.empty_cache()?;
        it.cache.begin_capture()?;
        it.play(captured, (MAIN, Some(&pool)), None)
    })
}
