//! The settings of named workers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tensor_compute::Routes;

use super::device_map::DeviceMap;
use super::list::InitMethod;
use crate::{DeviceName, Error, Result, TokenFile, Transport};

/// A way for a tensor to go from one worker to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TensorChannel {
    /// The destination fetches it from the source.
    Direct,
    /// It passes through this process, which is always possible.
    ThroughClient,
}

/// The settings of [`Workers`](super::Workers). A setter that refuses its value changes nothing.
///
/// Devices are written `cpu`, `wgpu:0`, `cuda:1` or as a bare index. On this machine an index is
/// a GPU's number. On a worker it is an index into the worker's list of devices.
#[derive(Clone, Debug)]
pub struct RpcOptions {
    pub(super) num_worker_threads: usize,
    pub(super) rpc_timeout: Option<Duration>,
    pub(super) init_method: InitMethod,
    devices: Option<BTreeSet<DeviceName>>,
    pub(super) device_maps: BTreeMap<String, DeviceMap>,
    pub(super) transports: Vec<Transport>,
    channels: Vec<TensorChannel>,
    pub(super) tokens: TokenFile,
}

impl Default for RpcOptions {
    fn default() -> Self {
        Self {
            num_worker_threads: 16,
            rpc_timeout: Some(Duration::from_secs(60)),
            init_method: InitMethod::Environment,
            devices: None,
            device_maps: BTreeMap::new(),
            transports: vec![Transport::WebSocket, Transport::Iroh],
            channels: vec![TensorChannel::Direct, TensorChannel::ThroughClient],
            tokens: TokenFile::default(),
        }
    }
}

fn not_empty<T>(items: impl IntoIterator<Item = T>, option: &str) -> Result<Vec<T>> {
    let items = Some(Vec::from_iter(items)).filter(|items| !items.is_empty());
    items.ok_or_else(|| Error::invalid(format!("{option} needs at least one entry")))
}

impl RpcOptions {
    /// How many sends and receives may be under way at once; 16 by default.
    pub fn num_worker_threads(&self) -> usize {
        self.num_worker_threads
    }

    /// Sets [`num_worker_threads`](Self::num_worker_threads), which must be positive.
    pub fn set_num_worker_threads(&mut self, count: usize) -> Result<&mut Self> {
        if count == 0 {
            return Err(Error::invalid("num_worker_threads must be positive"));
        }
        self.num_worker_threads = count;
        Ok(self)
    }

    /// The seconds that a connect, a read or a sync may take; 60 by default, and 0 for no limit.
    pub fn rpc_timeout(&self) -> f64 {
        self.rpc_timeout.map_or(0.0, |limit| limit.as_secs_f64())
    }

    /// Sets [`rpc_timeout`](Self::rpc_timeout), which must not be negative.
    pub fn set_rpc_timeout(&mut self, seconds: f64) -> Result<&mut Self> {
        let wrong =
            |_| Error::invalid(format!("rpc_timeout is {seconds}, and must be seconds from 0 up"));
        let limit = Duration::try_from_secs_f64(seconds).map_err(wrong)?;
        self.rpc_timeout = (seconds > 0.0).then_some(limit);
        Ok(self)
    }

    /// Where the workers are listed. `env://`, the default, reads `TELETENSOR_WORKERS=name=SPEC,…`.
    /// `file://PATH` reads a TOML file with a `[workers]` table, or a folder of
    /// [`Announcement`](super::Announcement)s.
    pub fn init_method(&self) -> String {
        self.init_method.to_string()
    }

    /// Sets [`init_method`](Self::init_method).
    pub fn set_init_method(&mut self, method: &str) -> Result<&mut Self> {
        self.init_method = method.parse()?;
        Ok(self)
    }

    /// The local accelerators that take part. By default they are those that the maps name.
    pub fn devices(&self) -> Vec<String> {
        let mapped = || self.sources().filter(|name| *name != DeviceName::Cpu).collect();
        self.devices.clone().unwrap_or_else(mapped).iter().map(ToString::to_string).collect()
    }

    /// Sets [`devices`](Self::devices). It refuses what is no accelerator, and a list that lacks
    /// one that a map names.
    pub fn set_devices(
        &mut self,
        devices: impl IntoIterator<Item = impl ToString>,
    ) -> Result<&mut Self> {
        let accelerator = |device: String| match device.parse::<DeviceName>()? {
            DeviceName::Cpu => {
                Err(Error::invalid("cpu is no accelerator, and takes part without being listed"))
            }
            name => Ok(name.on_this_machine()),
        };
        let listed = devices
            .into_iter()
            .map(|device| accelerator(device.to_string()))
            .collect::<Result<_>>();
        let changed =
            Self { devices: Some(listed.map_err(|e| e.context("set_devices"))?), ..self.clone() };
        self.sources()
            .try_for_each(|source| changed.check_takes_part(source))
            .map_err(|e| e.context("set_devices"))?;
        *self = changed;
        Ok(self)
    }

    /// For each worker, which of its devices each local device stands for.
    pub fn device_maps(&self) -> BTreeMap<String, BTreeMap<String, String>> {
        let written = |map: &DeviceMap| {
            map.0.iter().map(|(source, target)| (source.to_string(), target.to_string())).collect()
        };
        self.device_maps.iter().map(|(worker, map)| (worker.clone(), written(map))).collect()
    }

    /// Adds pairs of a local device and a device of `worker` to that worker's map. A map is
    /// one-to-one: this refuses a source that has another target, and a target that is taken.
    ///
    /// Without an entry for either, `cpu` stands for the worker's `cpu`.
    pub fn set_device_map(
        &mut self,
        worker: &str,
        pairs: impl IntoIterator<Item = (impl ToString, impl ToString)>,
    ) -> Result<&mut Self> {
        let mut map = self.device_maps.get(worker).cloned().unwrap_or_default();
        let merged = pairs.into_iter().try_for_each(|(source, target)| {
            let source = source.to_string().parse::<DeviceName>()?.on_this_machine();
            self.check_takes_part(source)?;
            map.insert(source, target.to_string().parse()?)
        });
        merged.map_err(|e| e.context(format_args!("set_device_map for {worker}")))?;
        self.device_maps.insert(worker.into(), map);
        Ok(self)
    }

    /// The transports to reach a worker by, in order of preference; WebSocket and then Iroh by default.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// Sets [`transports`](Self::transports).
    pub fn set_transports(
        &mut self,
        transports: impl IntoIterator<Item = Transport>,
    ) -> Result<&mut Self> {
        self.transports = not_empty(transports, "transports")?;
        Ok(self)
    }

    /// The ways that a tensor may go from worker to worker, in order of preference; directly and
    /// then through the client by default.
    pub fn channels(&self) -> &[TensorChannel] {
        &self.channels
    }

    /// Sets [`channels`](Self::channels).
    pub fn set_channels(
        &mut self,
        channels: impl IntoIterator<Item = TensorChannel>,
    ) -> Result<&mut Self> {
        self.channels = not_empty(channels, "channels")?;
        Ok(self)
    }

    /// Gives each worker its token from `tokens`, in place of the environment's.
    pub fn set_tokens(&mut self, tokens: TokenFile) -> &mut Self {
        self.tokens = tokens;
        self
    }

    fn sources(&self) -> impl Iterator<Item = DeviceName> {
        self.device_maps.values().flat_map(|map| map.0.keys().copied())
    }

    pub(super) fn check_takes_part(&self, local: DeviceName) -> Result<()> {
        match &self.devices {
            Some(listed) if local != DeviceName::Cpu && !listed.contains(&local) => {
                Err(Error::invalid(format!(
                    "{local} is not among the devices that take part, {:?}",
                    self.devices()
                )))
            }
            _ => Ok(()),
        }
    }

    /// The way through the client never fails where a direct one would work, so nothing follows it.
    pub(super) fn routes(&self) -> Routes {
        Routes {
            direct: self.channels[0] == TensorChannel::Direct,
            through_client: self.channels.contains(&TensorChannel::ThroughClient),
        }
    }
}
