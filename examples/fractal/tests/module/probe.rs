//! What the browser tests call inside a page.
#![cfg(target_family = "wasm")]

use teletensor::{DType, Device, RemoteOptions, Tensor};
use wasm_bindgen::prelude::*;

fn options(spec: &str, token: &str) -> Result<RemoteOptions, JsError> {
    Ok(spec.parse::<RemoteOptions>()?.credential(token))
}

/// A session that a test keeps across calls.
#[wasm_bindgen]
pub struct Probe(Device, Tensor);

#[wasm_bindgen]
impl Probe {
    /// Connects, and leaves a 2 by 2 matrix on the server.
    pub async fn connect(spec: &str, token: &str) -> Result<Probe, JsError> {
        let device = options(spec, token)?.new_session().init_async().await?;
        let kept = Tensor::from_vec(vec![1f32, 2., 3., 4.], [2, 2], &device)?;
        Ok(Self(device, kept))
    }

    /// `relu(x·x + x)` of that matrix, and then the gradient of its sum.
    pub async fn compute(&self) -> Result<Vec<f32>, JsError> {
        let x = self.1.require_grad()?;
        let y = x.matmul(&x)?.add(&x)?.relu()?;
        y.sum()?.backward()?;
        let gradient = x.grad().ok_or_else(|| JsError::new("there is no gradient"))?;
        Ok([y.to_vec_async().await?, gradient.to_vec_async().await?].concat())
    }

    /// Sends `count` numbers up and reads them back doubled. Gives how many are wrong.
    pub async fn echo(&self, count: u32) -> Result<usize, JsError> {
        let sent = Tensor::from_vec(Vec::from_iter(0..count), [count as usize], &self.0)?;
        self.0.ready().await?;
        let back: Vec<u32> = sent.mul(2)?.to_vec_async().await?;
        Ok((0..count).filter(|it| back.get(*it as usize) != Some(&(2 * it))).count())
    }

    /// Times that the session has gone on over a new link.
    pub async fn reconnects(&self) -> Result<u32, JsError> {
        Ok(self.0.stats_async().await?.reconnects as u32)
    }

    /// What each blocking call says.
    pub fn blocking(&self, spec: &str) -> Result<Vec<String>, JsError> {
        fn said<T>(result: Result<T, impl ToString>) -> String {
            result.err().map(|it| it.to_string()).unwrap_or_default()
        }
        let options = options(spec, "another")?;
        Ok(vec![
            said(options.clone().init()),
            said(options.host().devices()),
            said(options.host().status()),
            said(self.1.to_vec::<f32>()),
            said(self.0.sync()),
            said(self.0.stats()),
            said(self.0.memory()),
        ])
    }

    /// Counts in `runs` runs of 5,000 ops, with no read between them.
    pub async fn count(&self, runs: u32) -> Result<u32, JsError> {
        let mut count = Tensor::zeros([1], DType::U32, &self.0)?;
        for _ in 0..runs {
            self.0.ready().await?;
            count = (0..5000).try_fold(count, |count, _| count.add(1))?;
        }
        Ok(count.to_vec_async().await?[0])
    }

    /// Queues ops without a pause until one fails, and gives its error and the count on the device.
    pub async fn flood(&self) -> Result<Vec<String>, JsError> {
        let (mut count, mut queued) = (Tensor::zeros([1], DType::U32, &self.0)?, 0u32);
        let error = loop {
            match count.add(1) {
                Ok(next) => (count, queued) = (next, queued + 1),
                Err(error) => break error,
            }
        };
        self.0.ready().await?;
        let lost = queued - count.to_vec_async::<u32>().await?[0];
        Ok(vec![error.to_string(), format!("{lost} lost")])
    }
}

/// Uses each of a server's devices at once after listing them, and moves a sum along them.
#[wasm_bindgen]
pub async fn count_devices(spec: &str, token: &str) -> Result<u32, JsError> {
    let devices = options(spec, token)?.host().devices_async().await?;
    let mut count = Tensor::zeros([1], DType::U32, &devices[0])?;
    for device in &devices {
        count = count.to_device(device)?.add(1)?;
    }
    Ok(count.to_vec_async().await?[0])
}
