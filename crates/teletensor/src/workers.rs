//! Servers known by name, with device maps, for those who come from PyTorch RPC.

mod announcement;
mod device_map;
mod list;
mod options;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use announcement::Announcement;
use futures_util::future::{FutureExt, Shared, select_all};
pub use options::{RpcOptions, TensorChannel};
use parking_lot::Mutex;

use self::device_map::Placement;
use crate::{Device, DeviceName, Error, Pending, RemoteOptions, Result, Tensor, Transport};

/// Named servers, each with a session of this value's own on each of its devices.
///
/// ```no_run
/// # use teletensor::{RpcOptions, Tensor, Workers};
/// # fn run(x: Tensor) -> teletensor::Result<()> {
/// // With TELETENSOR_WORKERS=left=ws://…,right=iroh://…
/// let mut options = RpcOptions::default();
/// options.set_device_map("left", [("cpu", "1")])?;
/// let workers = Workers::init(&options)?;
/// let y = workers.send(&x, "left")?.relu()?;
/// let back = workers.receive(&y)?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Workers {
    options: RpcOptions,
    workers: BTreeMap<String, Worker>,
    /// The local device that each name last stood for, to which results come back.
    locals: Mutex<BTreeMap<DeviceName, Device>>,
    /// The moves that may still be under way.
    moving: Mutex<Vec<Shared<Pending<()>>>>,
}

#[derive(Debug)]
struct Worker {
    devices: Vec<Device>,
    placement: Placement,
}

impl Workers {
    /// Reads the list of workers that `options` names, and connects to each.
    pub fn init(options: &RpcOptions) -> Result<Self> {
        let listed = list::read(&options.init_method)?;
        if let Some(name) = options.device_maps.keys().find(|name| !listed.contains_key(*name)) {
            return Err(no_such_worker(name, listed.keys()).context("device_maps"));
        }
        let connect = |(name, specs): (String, Vec<String>)| {
            let worker = Worker::connect(&name, &specs, options)
                .map_err(|e| e.context(format_args!("worker {name}")))?;
            Ok((name, worker))
        };
        let workers = listed.into_iter().map(connect).collect::<Result<_>>()?;
        Ok(Self {
            options: options.clone(),
            workers,
            locals: Mutex::default(),
            moving: Mutex::default(),
        })
    }

    /// The workers' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.workers.keys().map(String::as_str)
    }

    /// A device of a worker: `cpu`, `wgpu:0` or `cuda:1` as the worker calls it, or its index there.
    pub fn device(&self, worker: &str, device: &str) -> Result<Device> {
        let found = self.worker(worker)?;
        let index = found
            .placement
            .index_of(device.parse()?)
            .map_err(|e| e.context(format_args!("worker {worker}")))?;
        Ok(found.devices[index].clone())
    }

    /// Moves a tensor to `worker`, onto the device that the worker's map gives for the tensor's.
    /// One on another worker goes by the inverse of that worker's map first.
    ///
    /// This returns at once, unless `num_worker_threads` moves are under way.
    pub fn send(&self, tensor: &Tensor, worker: &str) -> Result<Tensor> {
        let (target, from) = (self.worker(worker)?, tensor.device());
        if target.devices.contains(&from) {
            return Ok(tensor.clone());
        }
        let (local, is_here) = match self.home_of(&from)? {
            Some(local) => (local, false),
            None => (self.local_name(&from)?, true),
        };
        let index = target
            .placement
            .target_of(local)
            .map_err(|e| e.context(format_args!("worker {worker}")))?;
        if is_here {
            self.locals.lock().insert(local, from);
        }
        self.transfer(tensor, &target.devices[index])
    }

    /// Brings a tensor back from a worker, onto the local device that the inverse of its map gives.
    pub fn receive(&self, tensor: &Tensor) -> Result<Tensor> {
        let from = tensor.device();
        let local = self
            .home_of(&from)?
            .ok_or_else(|| Error::invalid(format!("{from} is no device of these workers")))?;
        let known = self.locals.lock().get(&local).cloned();
        self.transfer(tensor, &known.map_or_else(|| local.to_string().parse(), Ok)?)
    }

    fn worker(&self, name: &str) -> Result<&Worker> {
        self.workers.get(name).ok_or_else(|| no_such_worker(name, self.workers.keys()))
    }

    /// The local device that `device` stands for, if it is a worker's.
    fn home_of(&self, device: &Device) -> Result<Option<DeviceName>> {
        let home = |(name, worker): (&String, &Worker)| {
            let index = worker.devices.iter().position(|it| it == device)?;
            Some(
                worker
                    .placement
                    .source_of(index)
                    .map_err(|e| e.context(format_args!("worker {name}"))),
            )
        };
        self.workers.iter().find_map(home).transpose()
    }

    fn local_name(&self, device: &Device) -> Result<DeviceName> {
        let foreign = |_| {
            Error::invalid(format!(
                "{device} is no device of this machine or of these workers; use to_device"
            ))
        };
        let name = device.to_string().parse::<DeviceName>().map_err(foreign)?.on_this_machine();
        self.options.check_takes_part(name).map(|()| name)
    }

    fn transfer(&self, tensor: &Tensor, device: &Device) -> Result<Tensor> {
        loop {
            let mut moving = self.moving.lock();
            // A move that has failed is over too, and its own result says why.
            moving.retain(|arrived| arrived.clone().now_or_never().is_none());
            if moving.len() < self.options.num_worker_threads {
                let (moved, arrived) = tensor.start_move(device, self.options.routes())?;
                moving.extend(arrived.map(|it| it.without_timeout().shared()));
                return Ok(moved);
            }
            let any = select_all(moving.clone());
            drop(moving);
            let _ = tensor_platform::block_on(
                any,
                self.options.rpc_timeout,
                "send fewer tensors at once",
            )?;
        }
    }
}

impl Worker {
    /// Connects by the first of the worker's addresses that answers, in the order of the transports.
    fn connect(name: &str, specs: &[String], options: &RpcOptions) -> Result<Self> {
        let mut failure =
            Error::invalid(format!("it has no address on the transports {:?}", options.transports));
        for transport in &options.transports {
            for spec in specs.iter().filter(|spec| Transport::of(spec) == Some(*transport)) {
                match Self::open(spec, options) {
                    Ok((devices, labels)) => {
                        let map = options.device_maps.get(name).cloned().unwrap_or_default();
                        return Ok(Self { placement: map.place(&labels)?, devices });
                    }
                    Err(error) => failure = error,
                }
            }
        }
        Err(failure)
    }

    /// The device that `spec` names is connected now, and each other one on its first use.
    fn open(spec: &str, options: &RpcOptions) -> Result<(Vec<Device>, Arc<[String]>)> {
        let mut remote = spec.parse::<RemoteOptions>()?.token_file(&options.tokens).new_session();
        remote = match options.rpc_timeout {
            Some(limit) => remote.connect_timeout(limit).timeout(limit),
            None => remote.connect_timeout(Duration::MAX),
        };
        Ok(remote.init_all()?)
    }
}

fn no_such_worker<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Error {
    Error::invalid(format!("there is no worker {name:?}, only {:?}", known.collect::<Vec<_>>()))
}
