//! What a model is made of.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tensor_core::{DType, Error, Result};

use crate::{LoadOptions, LoadReport, Parameter, WeightFiles};

/// A layer or a model, which says what it is made of. Derive it, or write [`members`](Self::members).
///
/// ```
/// # use tensor_nn::{Dropout, Linear, Module};
/// #[derive(Module)]
/// struct Block {
///     layers: Vec<Linear>,
///     #[module(rename = "output.dense")]
///     head: Option<Linear>,
///     dropout: Dropout,
///     #[module(skip)]
///     heads: usize,
/// }
/// ```
///
/// A field that is no module has to be skipped, so that no weight is left out by mistake:
///
/// ```compile_fail,E0277
/// # use tensor_core::Tensor;
/// # use tensor_nn::Module;
/// #[derive(Module)]
/// struct Scale {
///     weight: Tensor,
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Module`",
    note = "keep a weight in a `Parameter`, put `#[derive(Module)]` on a struct that holds weights, \
            and mark any other field `#[module(skip)]`"
)]
pub trait Module: Send + Sync {
    /// Its parameters and the modules inside it, by name.
    fn members(&self) -> Members;

    /// Unlike PyTorch's, it includes buffers such as running statistics. Each parameter is listed
    /// once, under the first of its names, such as `layers.0.weight`.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let mut seen = HashSet::new();
        let mut all = self.members().parameters;
        all.retain(|(_, parameter)| seen.insert(parameter.clone()));
        all
    }

    /// Gives each parameter the stored tensor of its name, in its own dtype and on its own device.
    ///
    /// One error names all that is missing, unexpected or of another shape. A load that fails changes
    /// nothing, so a device holds the old values beside the new until it is done. PyTorch's
    /// `num_batches_tracked`, `position_ids` and `rotary_emb.inv_freq` may be on one side only.
    fn load_state_dict(&self, weights: &WeightFiles) -> Result<()> {
        self.load_state_dict_with(weights, &LoadOptions::default()).map(drop)
    }

    /// As [`load_state_dict`](Self::load_state_dict), with renames, in half precision, or not strictly.
    fn load_state_dict_with(
        &self,
        weights: &WeightFiles,
        options: &LoadOptions,
    ) -> Result<LoadReport> {
        crate::weights::load_state_dict(&self.members().parameters, weights, options)
    }

    /// Puts it in training mode, in which modules start.
    fn train(&self) {
        for mode in self.members().modes {
            mode.evaluating.store(false, Ordering::Relaxed);
        }
    }

    /// Puts it in evaluation mode: no dropout, and batch norms use their running statistics.
    fn eval(&self) {
        for mode in self.members().modes {
            mode.evaluating.store(true, Ordering::Relaxed);
        }
    }

    /// Converts every float parameter to `dtype`. With `f16` or `bf16`, layers still take and give
    /// `f32`, and keep no `f32` copy. Call it before an optimizer is made.
    fn set_weight_dtype(&self, dtype: DType) -> Result<()> {
        if !dtype.is_float() {
            return Err(Error::invalid(format!("set_weight_dtype: {dtype} is no float")));
        }
        self.members().parameters.iter().try_for_each(|(_, it)| it.convert_floats(dtype))
    }
}

/// The parts of a [`Module`].
#[derive(Debug, Default)]
#[must_use]
pub struct Members {
    /// A tied parameter is here under each of its names.
    pub(crate) parameters: Vec<(String, Parameter)>,
    modes: Vec<Mode>,
}

impl Members {
    /// Adds a parameter, if there is one.
    pub fn parameter<'a>(
        mut self,
        name: impl Display,
        parameter: impl Into<Option<&'a Parameter>>,
    ) -> Self {
        if let Some(parameter) = parameter.into() {
            self.parameters.push((name.to_string(), parameter.clone()));
        }
        self
    }

    /// Adds all of a module's, with `name` and a dot before their names.
    pub fn module<M: Module + ?Sized>(self, name: impl Display, module: &M) -> Self {
        self.extended(&name.to_string(), ".", module)
    }

    /// Adds all of a module's, under their own names.
    pub fn flattened<M: Module + ?Sized>(self, module: &M) -> Self {
        self.extended("", "", module)
    }

    fn extended<M: Module + ?Sized>(mut self, prefix: &str, dot: &str, module: &M) -> Self {
        let Self { parameters, modes } = module.members();
        for (own, parameter) in parameters {
            let dot = if own.is_empty() { "" } else { dot };
            self.parameters.push((format!("{prefix}{dot}{own}"), parameter));
        }
        self.modes.extend(modes);
        self
    }

    /// Adds a switch that [`Module::train`] and [`Module::eval`] set.
    pub fn mode(mut self, mode: &Mode) -> Self {
        self.modes.push(mode.clone());
        self
    }
}

/// Whether a layer is being trained. Clones are the same switch.
#[derive(Clone, Debug, Default)]
pub struct Mode {
    evaluating: Arc<AtomicBool>,
}

impl Mode {
    /// Whether it is in training mode.
    pub fn is_training(&self) -> bool {
        !self.evaluating.load(Ordering::Relaxed)
    }
}

impl Module for Mode {
    fn members(&self) -> Members {
        Members::default().mode(self)
    }
}

/// It has no name but the one that its owner gives it.
impl Module for Parameter {
    fn members(&self) -> Members {
        Members::default().parameter("", self)
    }
}

/// The modules are named by their indices.
impl<M: Module> Module for [M] {
    fn members(&self) -> Members {
        let mut members = Members::default();
        for (index, module) in self.iter().enumerate() {
            members = members.module(index, module);
        }
        members
    }
}

impl<M: Module, const N: usize> Module for [M; N] {
    fn members(&self) -> Members {
        self.as_slice().members()
    }
}

impl<M: Module> Module for Vec<M> {
    fn members(&self) -> Members {
        self.as_slice().members()
    }
}

impl<M: Module> Module for Option<M> {
    fn members(&self) -> Members {
        self.as_ref().map(M::members).unwrap_or_default()
    }
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn members(&self) -> Members {
        (**self).members()
    }
}

impl<M: Module + ?Sized> Module for Arc<M> {
    fn members(&self) -> Members {
        (**self).members()
    }
}
