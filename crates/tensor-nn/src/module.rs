//! What a model is made of.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Parameter;

/// A layer or a model, which says what it is made of.
///
/// ```
/// # use tensor_nn::{Dropout, Linear, Members, Module};
/// struct Block {
///     layers: Vec<Linear>,
///     dropout: Dropout,
/// }
///
/// impl Module for Block {
///     fn members(&self) -> Members {
///         Members::default().module("layers", &self.layers).module("dropout", &self.dropout)
///     }
/// }
/// ```
pub trait Module: Send + Sync {
    /// Its parameters and the modules inside it, by name.
    fn members(&self) -> Members;

    /// Each parameter once, under the first of its names, such as `layers.0.weight`. Those that
    /// are not trained, such as running statistics, are among them.
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let (mut seen, mut all) = (HashSet::new(), self.members().parameters);
        all.retain(|(_, parameter)| seen.insert(parameter.clone()));
        all
    }

    /// Puts it in training mode, in which modules start.
    fn train(&self) {
        self.members()
            .modes
            .iter()
            .for_each(|mode| mode.evaluating.store(false, Ordering::Relaxed));
    }

    /// Puts it in evaluation mode: no dropout, and batch norms use their running statistics.
    fn eval(&self) {
        self.members().modes.iter().for_each(|mode| mode.evaluating.store(true, Ordering::Relaxed));
    }
}

/// The parts of a [`Module`].
#[derive(Debug, Default)]
#[must_use]
pub struct Members {
    parameters: Vec<(String, Parameter)>,
    modes: Vec<Mode>,
}

impl Members {
    /// Adds a parameter, if there is one.
    pub fn parameter<'a>(
        mut self,
        name: impl Display,
        parameter: impl Into<Option<&'a Parameter>>,
    ) -> Self {
        self.parameters
            .extend(parameter.into().map(|parameter| (name.to_string(), parameter.clone())));
        self
    }

    /// Adds all of a module's, with `name` and a dot before their names.
    pub fn module(mut self, name: impl Display, module: &(impl Module + ?Sized)) -> Self {
        let Self { parameters, modes } = module.members();
        self.parameters.extend(
            parameters.into_iter().map(|(own, parameter)| (format!("{name}.{own}"), parameter)),
        );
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

/// The modules are named by their places.
impl<M: Module> Module for Vec<M> {
    fn members(&self) -> Members {
        self.iter()
            .enumerate()
            .fold(Members::default(), |members, (place, module)| members.module(place, module))
    }
}

impl<M: Module + ?Sized> Module for Box<M> {
    fn members(&self) -> Members {
        (**self).members()
    }
}

/// Implements [`Module`] for a layer whose members are these parameters.
macro_rules! of_parameters {
    ($layer:ty: $($field:ident),*) => {
        impl $crate::Module for $layer {
            fn members(&self) -> $crate::Members {
                $crate::Members::default()$(.parameter(stringify!($field), &self.$field))*
            }
        }
    };
}
pub(crate) use of_parameters;
