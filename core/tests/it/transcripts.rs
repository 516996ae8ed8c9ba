//! The driver calls of the main scenarios. Where the pool puts a buffer is no part of them.

use std::fmt::Write;

use gpu_tether_mock::{Call, Module, Profile, hold};

use crate::support::*;

/// Takes the transcript without the pool's calls, and with each region reduced to its length.
fn work(bench: &Bench) -> String {
    let is_pools = |call: Call| {
        call.is_memory()
            || matches!(
                call,
                Call::CreateWindow | Call::ReleaseWindow | Call::ReserveRange | Call::ReleaseRange
            )
    };
    let transcript = bench.device.take_transcript_of(|call| !is_pools(call));
    let word = |word: &str| match word.split_once(':') {
        Some((place, len)) if place.contains('+') => format!("bytes:{len}"),
        _ => word.into(),
    };
    transcript
        .split_inclusive([' ', '(', ')', ','])
        .map(word)
        .collect()
}

fn recorded<'a>() -> Setup<'a> {
    setup().habits(|it| it.transcript(true))
}

#[test]
fn upload_compute_and_download_on_two_queues() {
    recorded().each(|bench| {
        let [copy, compute] = bench.queues();
        let input = copy.upload(&[1u32, 2, 3])?;
        let mut output = compute.alloc(3)?;
        compute.copy(&input, &mut output)?;
        drop(input);
        fetch(&copy, &output)?;
        drop((copy, compute, output));
        close(bench);
        let name = match bench.info().failures_persist {
            true => "pipeline",
            false => "pipeline_reading_each_fence",
        };
        insta::assert_snapshot!(name, work(bench));
        Ok(())
    });
}

#[test]
fn a_buffer_and_a_module_are_dropped_in_flight() {
    recorded().once(|bench| {
        let ([queue], module) = (bench.queues(), Module::load(bench)?);
        let buffer = filled(&queue, 4, 0x0102u16)?;
        let gate = hold(&queue)?;
        queue.submit(&buffer, |submission, buffer| {
            Module::launch(&module, submission, &[buffer.into()], |_| ())
        })?;
        let mut text = work(bench);
        drop((buffer, module));
        write!(text, "-- dropped\n{}", work(bench))?;
        bench.settle();
        write!(text, "-- maintenance, with the work held\n{}", work(bench))?;
        gate.open();
        bench.settle();
        write!(
            text,
            "-- maintenance, with the work finished\n{}",
            work(bench)
        )?;
        bench.trim(PATIENCE)?;
        write!(text, "-- trim\n{}", work(bench))?;
        insta::assert_snapshot!("dropped_in_flight", text);
        Ok(())
    });
}

#[test]
fn a_failed_context_stops_its_queue_before_it_releases_anything() {
    recorded().once(|bench| {
        let [queue] = bench.queues();
        filled(&queue, 4, 1u8)?;
        bench.device.fault();
        drop(queue);
        close(bench);
        insta::assert_snapshot!("failure", work(bench));
        Ok(())
    });
}

#[test]
fn memory_is_made_and_released_in_nested_order() {
    recorded().on(
        [Profile::Cuda, Profile::CudaSegments, Profile::NvidiaOpenCl],
        |bench| {
            filled(&bench.queue()?, 4, 1u8)?;
            close(bench);
            let transcript = bench.device.take_transcript();
            let mut calls: Vec<_> = transcript
                .lines()
                .filter_map(|line| line.split('(').next())
                .collect();
            calls.dedup();
            insta::assert_snapshot!(
                format!("life_on_{}", bench.profile.name()),
                calls.join("\n")
            );
            Ok(())
        },
    );
}
