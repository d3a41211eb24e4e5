//! Splits a model's layers over devices, by the memory that each may allocate.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use indicatif::HumanBytes;
use tensor_core::{Device, Error, ErrorKind};

use crate::checkpoint::Checkpoint;
use crate::decode::Generation;
use crate::memory::MemoryNeeds;

/// The layers that one device runs.
#[derive(Clone, Debug)]
pub struct Placement {
    /// The device.
    pub device: Device,
    /// Its layers.
    pub layers: Range<usize>,
}

/// Gives each of `devices` its layers: in the `proportions` if there are any, and else so that
/// they are about equally full. What cannot fit is refused, and nothing has then been sent.
pub fn split(
    checkpoint: &Checkpoint,
    generation: &Generation,
    devices: &[Device],
    proportions: &[f64],
) -> Result<Vec<Placement>> {
    let capacity = generation.capacity(checkpoint.config())?;
    split_for(checkpoint, generation.prompt.len(), capacity, devices, proportions)
}

/// As [`split`], for a text of `capacity` tokens, `prompt` of them given.
pub(crate) fn split_for(
    checkpoint: &Checkpoint,
    prompt: usize,
    capacity: usize,
    devices: &[Device],
    proportions: &[f64],
) -> Result<Vec<Placement>> {
    let layers = checkpoint.config().layers;
    ensure!(!devices.is_empty(), "no device is given");
    checkpoint.check_options()?;
    // A device that ends up without layers can only make the cache larger here than it will be.
    let activations = checkpoint.activations_on(devices)?;
    let needs = checkpoint.needs(prompt, capacity, checkpoint.cache_dtype(activations)?)?;
    ensure!(
        proportions.iter().all(|part| part.is_finite() && *part >= 0.0),
        "--split takes numbers from 0 up"
    );
    ensure!(
        proportions.is_empty() || proportions.iter().any(|part| *part > 0.0),
        "--split gives no device any layer"
    );
    let free = devices
        .iter()
        .map(|device| Ok(device.memory().with_context(|| device.to_string())?.available()));
    let free = free.collect::<Result<Vec<u64>>>()?;

    let counts = if proportions.is_empty() {
        by_memory(layers, needs, &free)
    } else {
        by_proportion(layers, proportions)
    };
    ensure!(
        counts.len() == devices.len(),
        "--split has {} numbers, for {} devices",
        counts.len(),
        devices.len()
    );
    let mut placements = Vec::new();
    let mut start = 0;
    // Only the first device has work without any layer.
    for (index, count) in
        counts.into_iter().enumerate().filter(|(index, count)| *index == 0 || *count > 0)
    {
        let device = &devices[index];
        let needed = needs.fixed(index) + needs.layer * count as u64;
        // The device is asked too, so that a server lists the shortage for its operator.
        if needed > free[index] && device.check_memory(needed).is_err() {
            let message = format!(
                "the model does not fit: {device} may allocate {}, and needs {} for {}{count} of {layers} layers at {capacity} tokens; \
                 add a device, or use fewer tokens or smaller weights",
                HumanBytes(free[index]),
                HumanBytes(needed),
                if index == 0 { "the embeddings and " } else { "" },
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message).into());
        }
        placements.push(Placement { device: device.clone(), layers: start..start + count });
        start += count;
    }
    Ok(placements)
}

/// Assigns the layers one by one, each to the device for which `load(device, layers)` is least.
fn assign_layers(layers: usize, devices: usize, load: impl Fn(usize, usize) -> f64) -> Vec<usize> {
    let mut counts = vec![0; devices];
    for _ in 0..layers {
        let with_one_more = |index: &usize| load(*index, counts[*index] + 1);
        if let Some(index) =
            (0..devices).min_by(|a, b| with_one_more(a).total_cmp(&with_one_more(b)))
        {
            counts[index] += 1;
        }
    }
    counts
}

/// No device passes its limit while another has room, so this fits whenever any split does.
fn by_memory(layers: usize, needs: MemoryNeeds, free: &[u64]) -> Vec<usize> {
    assign_layers(layers, free.len(), |index, count| {
        (needs.fixed(index) + needs.layer * count as u64) as f64 / free[index] as f64
    })
}

fn by_proportion(layers: usize, proportions: &[f64]) -> Vec<usize> {
    assign_layers(layers, proportions.len(), |index, count| {
        (count as f64 - 0.5) / proportions[index]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_that_add_up_to_the_layers_are_kept_and_others_are_proportions() {
        assert_eq!(by_proportion(30, &[1.0, 0.0, 29.0]), [1, 0, 29]);
        assert_eq!(by_proportion(30, &[7.0, 12.0, 11.0]), [7, 12, 11]);
        assert_eq!(by_proportion(30, &[2.0, 1.0]), [20, 10]);
    }

    #[test]
    fn memory_is_filled_evenly_and_to_the_last_byte_if_need_be() {
        let needs = MemoryNeeds { ends: 50, layer: 10, working: 5 };
        assert_eq!(by_memory(10, needs, &[1000, 1000]), [3, 7]);
        assert_eq!(by_memory(10, needs, &[65, 14, 95]), [1, 0, 9]);
    }
}
