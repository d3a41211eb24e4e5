//! Ops over several devices. They are made of moves, so between servers no byte passes the client.

use tensor_core::{Device, Error, Result, Tensor};

/// A smaller tensor is summed on one device, since its moves cost little more than their delay.
const WORTH_SHARING: usize = 1 << 16;

/// `x` on each of `devices`. Each that has it passes it on, so no link carries it often.
pub fn broadcast(x: &Tensor, devices: &[Device]) -> Result<Vec<Tensor>> {
    let (mut holders, mut copies) = (vec![x.clone()], Vec::new());
    for device in devices {
        if *device == x.device() {
            copies.push(x.clone());
            continue;
        }
        // The holders double in each round.
        let sender = holders.len() - (1 << holders.len().ilog2());
        holders.push(holders[sender].to_device(device)?);
        copies.extend(holders.last().cloned());
    }
    Ok(copies)
}

/// The sum of tensors of one shape, on the device of each. All results are the same to the bit.
///
/// Each device sums one part and hands it round, so it sends less than twice its tensor's size,
/// however many devices there are.
pub fn all_reduce(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    let Some(first) = tensors.first() else { return Ok(Vec::new()) };
    if let Some(other) =
        tensors.iter().find(|it| (it.shape(), it.dtype()) != (first.shape(), first.dtype()))
    {
        return Err(Error::invalid(format!(
            "all_reduce: {first:?} and {other:?} differ in shape or dtype"
        )));
    }
    let devices: Vec<_> = tensors.iter().map(Tensor::device).collect();
    let owners = if first.numel() < WORTH_SHARING { &devices[..1] } else { &devices[..] };
    let flat = tensors.iter().map(|tensor| tensor.reshape(-1)).collect::<Result<Vec<_>>>()?;
    let sum_of_part = |(part, owner): (usize, &Device)| {
        let range = first.numel() * part / owners.len()..first.numel() * (part + 1) / owners.len();
        let piece = |tensor: &Tensor| tensor.slice(0, range.clone())?.to_device(owner);
        flat[1..].iter().try_fold(piece(&flat[0])?, |sum, tensor| sum + piece(tensor))
    };
    let sums = owners.iter().enumerate().map(sum_of_part).collect::<Result<Vec<_>>>()?;
    let gathered = |device| {
        Tensor::cat(&sums.iter().map(|sum| sum.to_device(device)).collect::<Result<Vec<_>>>()?, 0)?
            .reshape(first.shape())
    };
    devices.iter().map(gathered).collect()
}
