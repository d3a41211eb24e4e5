//! Launches one of our kernels: finds or compiles it, and cuts its work into bounded dispatches.

mod arguments;
mod binding;

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use arguments::arguments;
pub use arguments::{Arguments, Bind, Expanded, Take};
pub use binding::Binding;
use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use tensor_ir::{Error, ErrorKind, Result};

use crate::context::Context;
use crate::pool::ALIGNMENT;
use arguments::ArgumentKey;

/// Kernels count places and threads in 32 bits.
pub const MAX_PLACES: usize = 1 << 31;
/// The work of loading or storing one element, in multiply-adds.
pub const ELEMENT: u64 = 16;
/// Every device takes a row of this many workgroups.
const MAX_GROUPS: usize = 65_535;
const THREADS: usize = 128;

/// What a kernel's code depends on besides its arguments.
pub trait Config: Clone + Debug + Eq + Hash + Send + Sync + 'static {}
impl<C: Clone + Debug + Eq + Hash + Send + Sync + 'static> Config for C {}

/// The threads of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    groups: usize,
    threads: usize,
    /// If there is one, the kernel gets the number of its thread, which is below it. If not, it gets
    /// the number of its workgroup.
    count: Option<usize>,
    /// Of each thread, in multiply-adds.
    work: u64,
    /// The most that one thread makes in all of its loops.
    iterations: usize,
    uses_tensor_cores: bool,
    is_optional: bool,
}

impl Grid {
    /// `count` threads that do not meet at barriers.
    pub fn threads(count: usize) -> Self {
        Self { count: Some(count), ..Self::groups(count.div_ceil(THREADS), THREADS) }
    }

    pub fn groups(groups: usize, threads: usize) -> Self {
        let work = 2 * ELEMENT;
        Self {
            groups,
            threads,
            count: None,
            work,
            iterations: 0,
            uses_tensor_cores: false,
            is_optional: false,
        }
    }

    /// Each thread makes `iterations` of so much `work`.
    pub fn looping(self, iterations: usize, work: u64) -> Self {
        Self { iterations, work: work.saturating_mul(iterations.max(1) as u64), ..self }
    }

    pub fn on_tensor_cores(self) -> Self {
        Self { uses_tensor_cores: true, ..self }
    }

    /// If so, it is not launched when that would pass the bound on compiled kernels.
    pub fn optional(self, is_optional: bool) -> Self {
        Self { is_optional, ..self }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Key<C> {
    pub name: &'static str,
    pub config: C,
    arguments: Vec<ArgumentKey>,
    threads: usize,
    is_counted: bool,
}

/// Writes a kernel's code, given the number of the thread or of the workgroup.
pub type Define<C> = fn(&Scope, NativeExpand<u32>, &mut Expanded, C);

#[derive(Clone)]
pub struct Kernel<C> {
    pub key: Arc<Key<C>>,
    id: KernelId,
    define: Define<C>,
    device: Arc<DeviceProperties>,
}

#[cube]
fn group_number(first: u32) -> u32 {
    first + CUBE_POS_X
}

#[cube]
fn thread_number(group: u32) -> u32 {
    group * CUBE_DIM_X + UNIT_POS_X
}

#[cube]
fn is_below(number: u32, end: u32) -> bool {
    number < end
}

fn settings(threads: usize) -> KernelSettings {
    KernelSettings::new(
        CubeDim::new_1d(threads as u32).into(),
        ExecutionMode::Unchecked,
        AddressType::U32,
    )
}

impl<C: Config> KernelMetadata for Kernel<C> {
    fn name(&self) -> &'static str {
        self.key.name
    }

    fn id(&self) -> KernelId {
        self.id.clone()
    }

    fn address_type(&self) -> ElemType {
        AddressType::U32.unsigned_type()
    }
}

impl<C: Config> CubeKernel for Kernel<C> {
    fn define(&self) -> KernelDefinition {
        let Key { name, config, arguments, threads, is_counted } = &*self.key;
        let mut builder =
            KernelBuilder::new(settings(*threads).kernel_name(format!("{name}_kernel")));
        builder.device_properties(&self.device);
        let first = u32::expand_scalar(&mut builder);
        let count = u32::expand_scalar(&mut builder);
        let mut expanded = Expanded::new(arguments, &mut builder);
        let scope = &builder.scope;
        let group = group_number::expand(scope, first);
        let number = if *is_counted { thread_number::expand(scope, group) } else { group };
        if_expand(scope, is_below::expand(scope, number, count), |scope| {
            (self.define)(scope, number, &mut expanded, config.clone());
        });
        builder.build()
    }
}

impl<C: Config> Kernel<C> {
    fn new(
        client: &Client,
        name: &'static str,
        define: Define<C>,
        config: C,
        arguments: &Arguments,
        grid: &Grid,
    ) -> Self {
        let is_counted = grid.count.is_some();
        let key = Arc::new(Key {
            name,
            config,
            arguments: arguments.keys(),
            threads: grid.threads,
            is_counted,
        });
        let id = KernelId::new::<Self>()
            .info(key.clone())
            .cube_dim(CubeDim::new_1d(grid.threads as u32).into())
            .mode(ExecutionMode::Unchecked);
        Self { key, id, define, device: client.properties_shared() }
    }

    /// Queues the workgroups `groups` of `grid`.
    fn dispatch(self, client: &Client, arguments: &Arguments, grid: &Grid, groups: Range<usize>) {
        let mut launcher = KernelLauncher::new(settings(grid.threads));
        launcher.register_scalar(groups.start as u32);
        launcher.register_scalar(grid.count.unwrap_or(grid.groups) as u32);
        arguments.register(&mut launcher, None);
        launcher.launch(CubeCount::Static(groups.len() as u32, 1, 1), self, client);
    }

    /// Compiles it by a launch in which no thread does anything. cubecl leaves a compiler's error on
    /// the buffers, so `scratch` stands in for all of them.
    fn compile(
        self,
        client: &Client,
        arguments: &Arguments,
        scratch: &Handle,
    ) -> Result<(), ServerError> {
        let mut launcher = KernelLauncher::new(settings(self.key.threads));
        launcher.register_scalar(0u32);
        launcher.register_scalar(0u32);
        arguments.register(&mut launcher, Some(scratch));
        launcher.launch(CubeCount::new_single(), self, client);
        client.check([scratch])
    }
}

pub fn too_many(count: usize) -> Error {
    let message =
        format!("a GPU kernel takes at most {MAX_PLACES} elements or threads, not {count}");
    Error::new(ErrorKind::Unsupported, message)
}

/// What [`launch!`] calls.
pub fn run<C: Config>(
    cx: &mut Context,
    grid: Grid,
    name: &'static str,
    define: Define<C>,
    mut arguments: Arguments,
    config: C,
) -> Result<bool> {
    cx.launch_held()?;
    let gpu = cx.gpu.clone();
    let threads = grid.groups.saturating_mul(grid.threads).max(arguments.largest_number());
    if grid.groups == 0 {
        return Ok(true);
    } else if threads > MAX_PLACES {
        return Err(too_many(threads));
    } else if grid.iterations > gpu.features.loop_limit {
        let message = format!(
            "it needs {} steps in one thread, and this adapter allows {}",
            grid.iterations, gpu.features.loop_limit
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }

    let mut kernel =
        Kernel::new(&gpu.runtime.client, name, define, config.clone(), &arguments, &grid);
    let mut is_new = !gpu.has_kernel(&kernel.id);
    if is_new && !gpu.has_room_for_kernels() {
        if grid.is_optional {
            return Ok(false);
        }
        arguments.generalize();
        kernel = Kernel::new(&gpu.runtime.client, name, define, config, &arguments, &grid);
        is_new = !gpu.has_kernel(&kernel.id);
    }

    if is_new {
        let scratch = cx.new_buffer(ALIGNMENT)?;
        // On cubecl's own thread, a panic of its compiler comes back here too.
        let compile = |client: &Client| kernel.clone().compile(client, &arguments, &scratch);
        gpu.runtime.call(|client| client.exclusive(|| compile(client))?)?;
        gpu.add_kernel(kernel.id.clone());
        cx.counts.compilations += 1;
    }

    let group_work = grid.work.saturating_mul(grid.threads as u64).max(1);
    let most = ((gpu.features.quantum() / group_work) as usize).clamp(1, MAX_GROUPS);
    let at_once = grid.groups.div_ceil(grid.groups.div_ceil(most));
    for first in (0..grid.groups).step_by(at_once) {
        cx.stop.check()?;
        let groups = first..grid.groups.min(first + at_once);
        let work = group_work.saturating_mul(groups.len() as u64);
        gpu.runtime.call(|client| {
            kernel.clone().dispatch(client, &arguments, &grid, groups);
            Ok(())
        })?;
        cx.counts.launches += 1;
        cx.counts.tensor_core_launches += u64::from(grid.uses_tensor_cores);
        cx.queued(work)?;
    }
    Ok(true)
}

/// The [`Define`] of a `#[cube]` function that takes a number, `arguments`, and a configuration.
macro_rules! define_of {
    ($kernel:ident $(<$float:ty>)? ($($argument:expr),*)) => {
        |scope, number, expanded, config| {
            $kernel::expand$(::<$float>)?(
                scope,
                number,
                $(expanded.take(scope, stringify!($argument)),)*
                config,
            )
        }
    };
}

/// `launch!(cx, grid, kernel(arguments; config))` runs a `#[cube]` function, and says whether it did.
/// After `kernel`, `[dtype]` gives it the float type that `dtype` is computed in.
macro_rules! launch {
    ($cx:expr, $grid:expr, $kernel:ident [$dtype:expr] ($($argument:expr),*; $config:expr)) => {
        $crate::launch::launch!(@run $cx, $grid, $kernel, ($($argument),*), $config,
            if $dtype == tensor_ir::DType::F64 {
                $crate::launch::define_of!($kernel<f64>($($argument),*))
            } else {
                $crate::launch::define_of!($kernel<f32>($($argument),*))
            })
    };
    ($cx:expr, $grid:expr, $kernel:ident $(<$float:ty>)? ($($argument:expr),*; $config:expr)) => {
        $crate::launch::launch!(@run $cx, $grid, $kernel, ($($argument),*), $config,
            $crate::launch::define_of!($kernel $(<$float>)? ($($argument),*)))
    };
    (@run $cx:expr, $grid:expr, $kernel:ident, ($($argument:expr),*), $config:expr, $define:expr) => {{
        let mut arguments = $crate::launch::Arguments::new(&$cx.gpu.features);
        $($crate::launch::Bind::bind($argument, &mut arguments);)*
        let (grid, config) = ($grid, $config);
        $crate::launch::run($cx, grid, stringify!($kernel), $define, arguments, config)
    }};
}

pub(crate) use {define_of, launch};
