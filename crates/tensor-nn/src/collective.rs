//! Collective ops. They are made of `to_device`, so between servers no byte passes the client.

use tensor_core::{Device, Error, Result, Tensor};

/// A smaller tensor is summed on one device, since latency dominates its transfers.
const MIN_SHARDED_NUMEL: usize = 1 << 16;

/// A copy of `x` on each of `devices`. It spreads along a binomial tree, so no link carries it often.
pub fn broadcast(x: &Tensor, devices: &[Device]) -> Result<Vec<Tensor>> {
    let mut holders = vec![x.clone()];
    let mut copies = Vec::new();
    for device in devices {
        if *device == x.device() {
            copies.push(x.clone());
            continue;
        }
        // The holders double in each round.
        let sender = holders.len() - (1 << holders.len().ilog2());
        let copy = holders[sender].to_device(device)?;
        holders.push(copy.clone());
        copies.push(copy);
    }
    Ok(copies)
}

/// The sum of tensors of one shape, on the device of each. All results are the same to the bit.
///
/// It is a reduce-scatter and an all-gather, so each device sends less than twice its tensor's size,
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
    let owners = if first.numel() < MIN_SHARDED_NUMEL { &devices[..1] } else { &devices[..] };
    let flat = tensors.iter().map(|tensor| tensor.reshape(-1)).collect::<Result<Vec<_>>>()?;
    let mut sums = Vec::new();
    for (index, owner) in owners.iter().enumerate() {
        let start = first.numel() * index / owners.len();
        let end = first.numel() * (index + 1) / owners.len();
        let shard = |tensor: &Tensor| tensor.slice(0, start..end)?.to_device(owner);
        let mut sum = shard(&flat[0])?;
        for tensor in &flat[1..] {
            sum = sum.add(&shard(tensor)?)?;
        }
        sums.push(sum);
    }
    let gathered = |device| {
        Tensor::cat(&sums.iter().map(|sum| sum.to_device(device)).collect::<Result<Vec<_>>>()?, 0)?
            .reshape(first.shape())
    };
    devices.iter().map(gathered).collect()
}
