//! The Mandelbrot set, as tensor ops.

use teletensor::{DType, Device, Result, Tensor};

/// A point that stays near the origin for this many steps counts as inside the set.
const STEPS: u8 = 160;

/// A rectangle of the complex plane.
pub struct View {
    pub centre: [f64; 2],
    /// The side of a pixel.
    pub pitch: f64,
    pub size: [usize; 2],
}

impl View {
    /// For each pixel, the steps of `z = z² + c` before `z` leaves the circle of radius 2.
    pub fn steps(&self, device: &Device) -> Result<Tensor> {
        let axis = |axis: usize| {
            let size = self.size[axis] as f64;
            let first = self.centre[axis] - self.pitch * size / 2.0;
            Tensor::arange(0.0, size, 1.0, DType::F32, device)?.mul(self.pitch)?.add(first)
        };
        let (real, imaginary) = (axis(0)?, axis(1)?.unsqueeze(1)?);
        let zeros = |dtype| Tensor::zeros([self.size[1], self.size[0]], dtype, device);
        let (mut x, mut y, mut steps) = (zeros(DType::F32)?, zeros(DType::F32)?, zeros(DType::U8)?);
        for _ in 0..STEPS {
            let (xx, yy) = (x.square()?, y.square()?);
            // A point that has left grows to infinity or NaN, and neither is within the circle.
            steps.add_(&xx.add(&yy)?.le(4.0)?.to_dtype(DType::U8)?)?;
            y = y.mul(&x)?.mul(2.0)?.add(&imaginary)?;
            x = xx.sub(&yy)?.add(&real)?;
        }
        Ok(steps)
    }
}
