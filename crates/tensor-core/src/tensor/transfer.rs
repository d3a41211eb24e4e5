//! Moves a tensor to another device.

use tensor_compute::Routes;

use crate::{Device, Pending, Result, Tensor};

impl Tensor {
    /// The same values on `device`. On the tensor's own device this is a clone.
    ///
    /// The call returns at once. Between two servers the destination fetches the bytes from the
    /// source, and they pass through this process only where it cannot or may not;
    /// [`Device::stats`] counts which. A move that fails poisons its result.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        Ok(self.start_move(device, Routes::ANY)?.0)
    }

    /// The tensor on `device`, and what says that it has arrived if it has to move.
    #[doc(hidden)]
    pub fn start_move(
        &self,
        device: &Device,
        routes: Routes,
    ) -> Result<(Self, Option<Pending<()>>)> {
        if *self.0.client() == device.0 {
            return Ok((self.clone(), None));
        }
        let (moved, arrived) = device.0.import(&self.0, routes)?;
        let home = self.device();
        let back = move |gradients: Vec<Self>| {
            gradients.iter().map(|it| Ok(Some(it.start_move(&home, routes)?.0))).collect()
        };
        Ok((
            Self::with_gradient(vec![Self::untracked(moved)], &[self], back).swap_remove(0),
            Some(arrived),
        ))
    }
}
