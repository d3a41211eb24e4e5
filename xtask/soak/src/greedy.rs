//! The clients that take all the memory, time or sessions that they can.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use teletensor::{ConnectError, DType, Device, ErrorKind, Tensor};
use tensor_testkit::eventually;

use crate::clients::{ADMIN, GREEDY, Places, USER, connect, kill_a_client, options, work};

/// A session of the greedy token; none if that token has taken all it may.
fn greedy_session(places: &Places) -> Result<Option<Device>> {
    match connect(&places.websocket, GREEDY) {
        Ok(device) => Ok(Some(device)),
        Err(ConnectError::ServerFull { .. }) => Ok(None),
        Err(other) => Err(other.into()),
    }
}

/// Whether all that was queued has found memory.
fn has_fitted(device: &Device) -> Result<bool> {
    match device.sync() {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(false),
        synced => Ok(synced.map(|()| true)?),
    }
}

/// Fills its quota with small tensors of one size after another, and keeps every other one.
pub fn make_small_tensors(places: &Places, random: &mut Rng) -> Result<()> {
    let Some(device) = greedy_session(places)? else { return Ok(()) };
    let mut kept = Vec::new();
    for _ in 0..4 {
        let longest = 1 << random.u32(..16);
        let len = random.usize(1..=longest);
        let value = random.u8(..);
        let mut made = Vec::new();
        loop {
            let full = |_| Tensor::full([len], value, DType::U8, &device);
            let more = (0..(1 << 20) / (len + 256)).map(full).collect::<Result<Vec<_>, _>>()?;
            if !has_fitted(&device)? {
                break;
            }
            made.extend(more);
        }
        kept.extend(made.into_iter().step_by(2).map(|tensor| (value, tensor)));
    }
    for (value, tensor) in kept.iter().step_by(500) {
        ensure!(tensor.to_vec::<u8>()?.iter().all(|it| it == value), "a small tensor is wrong");
    }
    Ok(())
}

/// Queues an op that would take hours.
pub fn endless_op(device: &Device) -> Result<Tensor> {
    Ok(Tensor::full([1], 1, DType::F32, device)?.expand([1usize << 44])?.sum()?)
}

/// Starts an endless op, and then leaves, is ended by an admin, or dies. The op has to stop.
pub fn abandon_an_op(places: &Places, random: &mut Rng) -> Result<()> {
    let label = format!("endless {}", random.u64(..));
    let host = options(&places.websocket, ADMIN)?.host().clone();
    let session = || {
        let sessions = host.status()?.session_list;
        anyhow::Ok(sessions.iter().find(|it| it.label == label).map(|it| it.id))
    };
    match random.u8(..3) {
        0 => kill_a_client(&places.websocket, &["--endless", &label], random)?,
        way => {
            let device = options(&places.websocket, USER)?.label(&label).init()?;
            let read = endless_op(&device)?.to_vec_async::<f32>();
            sleep(Duration::from_millis(random.u64(..2000)));
            if way == 1 {
                host.admin().kill_session(session()?.context("its session is not listed")?)?;
                let was_ended =
                    read.wait().is_err_and(|it| it.kind() == ErrorKind::EndedByOperator);
                ensure!(was_ended, "an endless op has outlived its session");
            }
        }
    }
    // A session is listed for as long as its thread runs.
    eventually("an endless op has stopped", || session().is_ok_and(|it| it.is_none()));
    Ok(())
}

/// Opens sessions with a tensor each until it is refused. The other tokens have to get in still.
pub fn hoard_sessions(places: &Places, random: &mut Rng) -> Result<()> {
    let mut hoard = Vec::new();
    while let Some(device) = greedy_session(places)? {
        hoard.push(Tensor::ones([1 << 20], DType::U8, &device)?);
        has_fitted(&device)?;
    }
    for token in [USER, ADMIN] {
        work(&connect(&places.websocket, token)?, 3, random)?;
    }
    Ok(())
}
