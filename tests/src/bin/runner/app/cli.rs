//! The arguments of the runner's commands. `xtask` includes this file too, so that it can give
//! help and refuse a mistake before it builds the runner.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

/// The backends that can be selected or required.
pub const BACKENDS: [&str; 4] = ["mock", "cpu", "opencl", "cuda"];

#[derive(Args)]
#[command(after_help = "\
Prints a table of workloads by device, and fails if a cell does. A backend with no device is skipped.
The mock needs none, and is labelled as simulated; `cpu` is the example backend, with real pages.
A LIST has commas.

Example:
  cargo xtask hardware --backend opencl --require opencl --workload pipeline,waits")]
pub struct Hardware {
    /// Run only these backends, and any that are required
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = BACKENDS)]
    pub backend: Vec<String>,
    /// Fail if one of these backends has no device
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = BACKENDS)]
    pub require: Vec<String>,
    /// Run only these workloads, which are the table's rows; an unknown name lists them all
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub workload: Vec<String>,
    /// Leave these workloads out
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub skip: Vec<String>,
    /// Fail a cell, which is one workload on one device, if it takes longer than this
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    pub timeout: Duration,
    /// Run the CUDA cells, and no others, under NVIDIA's compute-sanitizer; needs a real GPU
    #[arg(long, conflicts_with_all = ["backend", "require"])]
    pub compute_sanitizer: bool,
    /// Print a list of {workload, backend, device, status}, and send the table to stderr
    #[arg(long)]
    pub json: bool,
    /// Also print every cell's figures, the reason for each skip, and all of each failure
    #[arg(long)]
    pub verbose: bool,
}

#[derive(Args)]
#[command(after_help = "\
To record a trace, run a program with GPU_TETHER_RECORD=DIR. It leaves a .csv file there.
The files of torch.cuda.memory._dump_snapshot and of rmm.enable_logging replay as they are.

Example:
  cargo xtask replay tests/traces/resnet50_train.csv.gz --budget 6.5GB --html resnet.html")]
pub struct Replay {
    /// A trace from GPU_TETHER_RECORD, a PyTorch memory snapshot, an RMM log, or any CSV of
    /// `op,id,bytes,stream` rows; it may be gzipped
    pub file: PathBuf,
    /// Which device of a PyTorch snapshot to read [default: that with the most allocations]
    #[arg(long, value_name = "NUMBER")]
    pub device: Option<usize>,
    /// Where to replay; `mock` simulates pages like CUDA's, and `mock-segments` segments like OpenCL's
    #[arg(long, default_value = "mock", value_parser = ["mock", "mock-segments", "opencl", "cuda"])]
    pub backend: String,
    /// The most device memory that the pool may reserve, such as 7000000000, 7GB or 6.5GiB
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub budget: Option<usize>,
    /// Also write a page of the memory over time, its largest holders and its address map
    #[arg(long, value_name = "OUT")]
    pub html: Option<PathBuf>,
    /// Print the figures as one JSON object
    #[arg(long)]
    pub json: bool,
}

/// The parts of the soak, quickest first.
pub const SOAK_PARTS: [&str; 4] = ["limits", "scaling", "mock", "pocl"];

#[derive(Args)]
#[command(after_help = "\
`limits` passes each limit and expects a named error, `scaling` compares costs at two sizes, and `mock`
and `pocl` are long runs whose memory must end flat. All four take about a quarter of an hour.

Example:
  cargo xtask soak --only mock --operations 1000000")]
pub struct Soak {
    /// Run only these parts, and fail if one cannot run here
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = SOAK_PARTS)]
    pub only: Vec<String>,
    /// How many operations to make on the mock
    #[arg(long, value_name = "COUNT", default_value_t = 100_000_000)]
    pub operations: u64,
    /// How long to run on PoCL
    #[arg(long, default_value = "600", value_parser = seconds)]
    pub seconds: Duration,
}

#[derive(Args)]
#[command(after_help = "\
Each row is `group: ours / baseline`, and the groups are wait, host, opencl, memory and gpu. Rows whose
device is absent are left out. A missed target is shown, but only a measurement that fails is an error.
Times mean little unless the machine is idle.

Example:
  cargo xtask bench 'host: warm'")]
pub struct Bench {
    /// Run only the rows whose name contains this, such as `host`, `memory`, `gpu` or `Llama`
    pub filter: Option<String>,
    /// Print a list of {name, ours, baseline, ratio, target, met}
    #[arg(long)]
    pub json: bool,
    /// Draw each ratio against its target, as SVG
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// Replace the figures between the marks of a page such as docs/internals/benchmarks.md
    #[arg(long, value_name = "FILE")]
    pub markdown: Option<PathBuf>,
    /// Measure nothing, and run the GPU rows' code on the stand-in for libcuda
    #[arg(long, conflicts_with_all = ["json", "chart", "markdown"])]
    pub rehearse: bool,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text
        .parse()
        .ok()
        .and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.ok_or("expected a number of seconds")
}

/// `kB` to `TB` count in thousands; `KiB` to `TiB`, and a bare `K` to `T`, in 1,024s.
fn bytes(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size such as 7000000000, 7GB or 6.5GiB";
    let text = text.replace('_', "").to_ascii_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text.as_bytes()[number.len()..] {
        [] | [b'b'] => 1,
        [prefix, rest @ ..] => {
            let power = b"kmgt"
                .iter()
                .position(|known| known == prefix)
                .ok_or(EXPECTED)?;
            let base: u128 = match rest {
                b"b" => 1000,
                b"" | b"i" | b"ib" => 1024,
                _ => return Err(EXPECTED),
            };
            base.pow(power as u32 + 1)
        }
    };
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| EXPECTED)?;
    let divisor = 10u128.checked_pow(fraction.len() as u32).ok_or(EXPECTED)?;
    (u128::from(digits) * unit / divisor)
        .try_into()
        .map_err(|_| "that size is too large")
}

#[cfg(test)]
mod tests {
    use super::bytes;

    #[test]
    fn sizes_take_decimal_and_binary_suffixes() {
        for (text, want) in [("0", 0), ("1_000", 1000), ("2kB", 2000), ("2K", 2048)] {
            assert_eq!(bytes(text), Ok(want), "{text}");
        }
        assert_eq!(bytes("1.5 GiB"), Ok(3 << 29));
        for text in ["", "GB", "-1", "1.2.3", "5 parsecs", "1Gx", "99999999999T"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
