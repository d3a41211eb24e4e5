//! The numbers that an optimizer step multiplies by, for kernels and the decomposition alike.

use super::AdamParams;

impl AdamParams {
    /// How much of the gradient, and of its square, is added to each moment.
    pub fn gains(&self) -> [f64; 2] {
        if self.summed { [1.0; 2] } else { [1.0 - self.beta1, 1.0 - self.beta2] }
    }

    /// What the weight is multiplied by, and how much of it is added to the gradient.
    pub fn decay(&self) -> [f64; 2] {
        if self.decoupled {
            [1.0 - self.rate * self.weight_decay, 0.0]
        } else {
            [1.0, self.weight_decay]
        }
    }

    /// The rate and eps with the bias correction in them. With these, the weight falls by
    /// `rate / (sqrt(second) + eps) * first`.
    pub fn corrected(&self) -> [f64; 2] {
        let correction = |beta: f64| {
            let to_average = if self.summed { 1.0 - beta } else { 1.0 };
            to_average / (1.0 - beta.powf(self.step as f64))
        };
        let root = correction(self.beta2).sqrt();
        [self.rate * correction(self.beta1) / root, self.eps / root]
    }
}
