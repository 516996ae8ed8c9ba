//! What a replay prints: our figures, beside those of the file's own allocator and of the models.

use gpu_tether_conformance::Figures;
use gpu_tether_conformance::trace::{Format, Origin, Trace};
use serde_json::json;

use super::super::cost::Cost;
use super::super::cost::pytorch::{self, Mode};

pub struct Findings<'a> {
    pub backend: &'a str,
    pub device: String,
    pub trace: &'a Trace,
    pub figures: Figures,
    /// Only a simulated driver says which calls it got.
    pub modelled_driver_ms: Option<f64>,
}

impl Findings<'_> {
    fn models(&self) -> [Cost; 2] {
        [Mode::Default, Mode::Expandable].map(|mode| pytorch::model(mode, self.trace))
    }

    pub fn json(&self) -> String {
        let (figures, [default, expandable]) = (self.figures, self.models());
        let recorded = self.trace.origin().map(|origin| {
            json!({
                "format": format_name(origin),
                "device": origin.device,
                "peak_reserved_bytes": origin.peak_reserved_bytes,
                "earlier_bytes": origin.earlier_bytes,
                "failed_allocations": origin.failed_allocations,
            })
        });
        let object = json!({
            "backend": self.backend,
            "device": self.device,
            "scaled_down_by": figures.scaled_down_by,
            "peak_live_bytes": figures.peak_live_bytes,
            "peak_reserved_bytes": figures.peak_reserved_bytes,
            "driver_memory_calls": figures.driver_memory_calls,
            "modelled_driver_ms": self.modelled_driver_ms,
            "host_waits": figures.host_waits,
            "ns_per_pair": figures.ns_per_pair,
            "recorded": recorded,
            "pytorch_default_model": default,
            "pytorch_expandable_model": expandable,
        });
        format!("{object:#}")
    }

    pub fn text(&self) -> String {
        let figures = self.figures;
        let facts = [
            ("device", format!("{}: {}", self.backend, self.device)),
            ("scaled down by", figures.scaled_down_by.to_string()),
            ("peak live bytes", figures.peak_live_bytes.to_string()),
            ("host waits", figures.host_waits.to_string()),
            ("ns per pair", format!("{:.1}", figures.ns_per_pair)),
        ];
        let mut lines = Vec::from(facts.map(|(name, value)| format!("{name:16} {value}")));
        lines.push(format!(
            "\n{:32} {:>19} {:>10} {:>12} {:>18}",
            "allocator", "peak reserved bytes", "times live", "driver calls", "modelled driver ms"
        ));
        lines.push(line(
            "gpu-tether",
            [figures.peak_reserved_bytes, figures.peak_live_bytes],
            Some(figures.driver_memory_calls),
            self.modelled_driver_ms,
        ));

        let live = self.trace.peak_live_bytes();
        if let Some(origin) = self.trace.origin() {
            let name = "the program's own, as recorded";
            lines.push(match origin.peak_reserved_bytes {
                Some(reserved) => line(name, [reserved, live], None, None),
                None => format!(
                    "{name:32} unknown: this {} shows only the requests, whose peak is {live} bytes",
                    format_name(origin)
                ),
            });
        }
        let names = [
            "PyTorch's default, modelled",
            "expandable segments, modelled",
        ];
        for (name, cost) in names.into_iter().zip(self.models()) {
            let (calls, ms) = (cost.driver_memory_calls, cost.modelled_driver_ms);
            let peaks = [cost.peak_reserved_bytes, live];
            lines.push(line(name, peaks, Some(calls), Some(ms)));
        }
        if figures.scaled_down_by > 1 {
            lines.push("Only gpu-tether's figures are scaled down.".into());
        }
        lines.join("\n")
    }
}

fn line(name: &str, [reserved, live]: [usize; 2], calls: Option<u64>, ms: Option<f64>) -> String {
    let ratio = reserved as f64 / live.max(1) as f64;
    let calls = calls.map_or("-".into(), |it| it.to_string());
    let ms = ms.map_or("-".into(), |it| format!("{it:.1}"));
    format!("{name:32} {reserved:19} {ratio:10.3} {calls:>12} {ms:>18}")
}

fn format_name(origin: &Origin) -> &'static str {
    match origin.format {
        Format::PyTorchSnapshot => "PyTorch snapshot",
        Format::RmmLog => "RMM log",
        _ => "unknown record",
    }
}

/// What a reader should know of a file before trusting its figures. Each follows the file's name.
pub fn caveats(trace: &Trace) -> Vec<String> {
    let mut caveats = Vec::new();
    if let overwritten @ 1.. = trace.overwritten_events() {
        caveats.push(format!(
            "is only the end of a run: the recorder had overwritten {overwritten} earlier events"
        ));
    }
    let Some(origin) = trace.origin() else {
        return caveats;
    };
    if let (Some(device), others @ [_, ..]) = (origin.device, &origin.other_devices[..]) {
        caveats.push(format!(
            "has several devices: this is device {device}, and --device takes one of {others:?}"
        ));
    }
    if !origin.has_history {
        caveats.push(
            "has no history, so this replays only what was live when it was taken; call \
             torch.cuda.memory._record_memory_history() before the work"
                .into(),
        );
    } else if let bytes @ 1.. = origin.earlier_bytes {
        caveats.push(format!(
            "begins in mid-run, with {bytes} bytes live: those are allocated first, and an \
             earlier peak does not show"
        ));
    }
    if let failed @ 1.. = origin.failed_allocations {
        caveats.push(format!(
            "has failed allocations, which are left out: {failed}"
        ));
    }
    caveats
}
