//! The core's rules and fault scenarios, on the mock. It is quick, so that mutation testing can run it.
#![cfg(not(any(loom, shuttle)))]

#[path = "../support/mod.rs"]
mod support;

mod adopted_captures;
mod adoption;
mod arguments;
mod backends;
mod bounds;
mod bystanders;
mod corners;
mod detaching;
mod exit;
mod failed_commands;
mod failure;
mod fork;
mod founding;
mod gl;
mod graphs;
mod history;
mod idle_contexts;
mod imports;
mod kernel_arguments;
mod labels;
mod layers;
mod many_readers;
mod many_waiters;
mod options;
mod ordering;
mod reentry;
mod refused_fences;
mod release;
mod replays;
mod retry;
mod reuse;
mod shortage;
mod stream_cache;
mod system;
mod teardown;
mod texts;
mod transcripts;
mod transfers;
mod waits;
