//! The manual's code samples, which have to compile, and the functions that they leave to the reader.
#![allow(unused, non_snake_case, reason = "a sample makes a value to show how, and stops there")]
#![allow(
    clippy::too_many_arguments,
    clippy::redundant_closure,
    reason = "these show what is given"
)]

use std::fs::File;
use std::ops::Range;
use std::time::{Duration, Instant};

use teletensor::nn::*;
use teletensor::*;

type Outcome = std::result::Result<(), Box<dyn std::error::Error>>;

include!(concat!(env!("OUT_DIR"), "/samples.rs"));

fn step(_: &Linear) -> Result<Tensor> {
    unreachable!()
}

fn mean_loss(_: &Linear, _: Range<usize>) -> Result<Tensor> {
    unreachable!()
}

fn rule(_: &[TensorSpec], _: usize) -> Result<Vec<TensorSpec>> {
    unreachable!()
}

fn handler(_: &Device, _: &[Tensor], _: usize) -> Result<Vec<Tensor>> {
    unreachable!()
}

fn read_at(_: u64, _: &mut [u8]) -> std::io::Result<()> {
    unreachable!()
}

fn save_before(_: Instant) -> Result<()> {
    unreachable!()
}
