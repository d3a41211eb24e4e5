//! Making tensors of weights, which a server with a store is sent only once.

#[cfg(feature = "remote")]
use tensor_client::RemoteStore;
use tensor_compute::Request;
use tensor_ir::Meta;

use crate::{DType, Device, Error, Result, Tensor, WeightData};

impl Device {
    /// Asks the device's server, in one round trip, which of `weights` its store holds. Without
    /// this, each [`Tensor::from_weights`] asks for itself. Where there is no store it does nothing.
    pub fn offer_weights(&self, weights: &[WeightData]) -> Result<()> {
        #[cfg(feature = "remote")]
        if let Some(store) = RemoteStore::of(&self.0)? {
            return store.offer(weights);
        }
        let _ = weights;
        Ok(())
    }
}

impl Tensor {
    /// A tensor of `dtype` whose rows are those of `parts` in turn. Most often there is one.
    ///
    /// A server with a store is sent only the bytes that it lacks, and keeps one copy in memory for
    /// all sessions of a token. This process holds only a few MiB of them at once.
    pub fn from_weights(parts: &[WeightData], dtype: DType, device: &Device) -> Result<Self> {
        Self::load_weights(parts, dtype, device, Some(&Vec::new), &drop)
    }

    /// As [`from_weights`](Self::from_weights), telling `progress` of the parts' bytes. If they
    /// have to be offered, all of `checkpoint` is; without one, no store is used.
    #[doc(hidden)]
    pub fn load_weights(
        parts: &[WeightData],
        dtype: DType,
        device: &Device,
        checkpoint: Option<&dyn Fn() -> Vec<WeightData>>,
        progress: &dyn Fn(u64),
    ) -> Result<Self> {
        let meta = Meta::new(&joined_shape(parts)?, dtype)?;
        // A store converts between these only, and rounds as a cast does.
        let is_narrow = |dtype| matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        let is_storable = |part: &WeightData| {
            part.dtype() == dtype || (is_narrow(part.dtype()) && is_narrow(dtype))
        };
        #[cfg(feature = "remote")]
        if let Some(checkpoint) = checkpoint
            && let Some(store) = RemoteStore::of(&device.0)?
        {
            if !store.was_offered(parts)? {
                store.offer(&checkpoint())?;
            }
            if parts.iter().all(is_storable) {
                return store.load(parts, meta, progress).map(Self::untracked);
            }
            let cast = |part: &WeightData| {
                let loaded = store.load(
                    std::slice::from_ref(part),
                    Meta::new(part.shape(), part.dtype())?,
                    progress,
                );
                Self::untracked(loaded?).to_dtype(dtype)
            };
            let mut parts = parts.iter().map(cast).collect::<Result<Vec<_>>>()?;
            return if parts.len() == 1 { Ok(parts.remove(0)) } else { Self::cat(&parts, 0) };
        }
        let _ = (checkpoint, is_storable);

        let blocks = parts.iter().flat_map(|part| part.blocks().map(move |block| (part, block)));
        let mut blocks = blocks.map(|(part, (offset, len))| {
            part.read(offset, len)
                .inspect(|_| progress(len.into()))
                .map(|bytes| (part.dtype(), bytes))
        });
        if parts.iter().any(|part| part.dtype() != dtype) {
            // A block at a time, so the device never holds the whole in both dtypes.
            let (mut flat, mut filled) =
                (Self::zeros(&*meta.shape, dtype, device)?.reshape(-1)?, 0);
            for block in blocks {
                let (stored, bytes) = block?;
                let count = bytes.len() / stored.size();
                let slab =
                    Self::untracked(device.0.create(Meta::new(&[count], stored)?, bytes.into())?);
                flat.slice_assign_([filled], &slab.to_dtype(dtype)?)?;
                filled += count;
            }
            return flat.reshape(meta.shape.to_vec());
        } else if parts.len() == 1 && meta.bytes() <= Request::CHUNK as u64 {
            let bytes = blocks.next().transpose()?.map(|(_, bytes)| bytes).unwrap_or_default();
            return device.0.create(meta, bytes.into()).map(Self::untracked);
        }
        let mut upload = device.0.upload(meta)?;
        blocks.try_for_each(|block| upload.write(block?.1.into()))?;
        upload.finish().map(Self::untracked)
    }
}

fn joined_shape(parts: &[WeightData]) -> Result<Vec<usize>> {
    let (first, rest) = parts.split_first().ok_or_else(|| Error::invalid("no weight is given"))?;
    let mut shape = first.shape().to_vec();
    for part in rest {
        match (&mut shape[..], part.shape()) {
            ([rows, tail @ ..], [more, other @ ..]) if tail == other => {
                *rows = rows.saturating_add(*more)
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{:?} and {:?} do not join",
                    first.shape(),
                    part.shape()
                )));
            }
        }
    }
    Ok(shape)
}
