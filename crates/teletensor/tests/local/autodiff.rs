//! The graph and the backward pass. Each op's own gradient is in the conformance suite.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use teletensor::ErrorKind::{InvalidUse, Unsupported};
use teletensor::{
    CpuOptions, CustomOp, CustomOpClient, DType, Device, RemoteServer, Result, Tensor, TensorSpec,
    no_grad, no_grad_async,
};

use crate::{assert_fails, cpu};

fn leaf(values: &[f32], device: &Device) -> Tensor {
    Tensor::from_slice(values, [values.len()], device).unwrap().require_grad().unwrap()
}

fn grad(x: &Tensor) -> Vec<f32> {
    x.grad().unwrap().to_vec().unwrap()
}

#[test]
fn gradients_add_up_over_uses_and_passes_and_stop_at_detach() -> Result<()> {
    let x = leaf(&[1., 2.], &cpu());
    let mut y = x.square()?;
    y.add_(&x)?;
    (&y + x.detach() * &x)?.sum()?.backward()?;
    assert_eq!(grad(&x), [4., 7.]);
    x.mul(10)?.backward_with(&Tensor::from_slice(&[1f32, 0.], [2], &x.device())?)?;
    assert_eq!(x.take_grad().unwrap().to_vec::<f32>()?, [14., 7.]);
    assert!(x.grad().is_none() && y.grad().is_none() && !x.gt(0)?.requires_grad());
    Ok(())
}

#[test]
fn a_leaf_is_changed_in_place_only_inside_no_grad_and_clamp_passes_all_at_its_bounds() -> Result<()>
{
    let mut x = leaf(&[0., 1., 2., 3.], &cpu());
    assert_fails(x.sub_(1), InvalidUse, "change a leaf inside no_grad");
    no_grad(|| x.sub_(1))?;
    x.clamp(0, 1)?.sum()?.backward()?;
    assert_eq!(grad(&x), [0., 1., 1., 0.]);
    Ok(())
}

#[test]
fn a_gradient_goes_back_through_a_move_and_a_cast() -> Result<()> {
    let x = leaf(&[1., 2.], &cpu());
    x.to_device(&cpu())?.to_dtype(DType::BF16)?.square()?.sum()?.backward()?;
    assert_eq!((x.grad().unwrap().device(), grad(&x)), (x.device(), vec![2., 4.]));
    Ok(())
}

#[test]
fn a_wrong_backward_says_why_and_changes_no_gradient() -> Result<()> {
    let x = leaf(&[1., 2.], &cpu());
    let y = x.exp()?;
    assert_fails(y.backward(), InvalidUse, "backward(f32[2]): it is not one number");
    assert_fails(y.backward_with(&y.sum()?), InvalidUse, "cannot be Tensor(f32[]");
    assert_fails(no_grad(|| y.sum())?.backward(), InvalidUse, "only inside no_grad");
    assert_fails(x.gt(0)?.require_grad(), InvalidUse, "only floats");
    y.sum()?.backward()?;
    let (before, later) = (grad(&x), leaf(&[1., 1.], &x.device()));
    assert_fails(
        (&y * &later + &x)?.sum()?.backward(),
        InvalidUse,
        "an earlier backward has freed this graph",
    );
    assert!(grad(&x) == before && later.grad().is_none());
    Ok(())
}

#[test]
fn no_grad_ends_with_its_scope_and_never_reaches_another_task() {
    let x = leaf(&[1.], &cpu());
    let is_recorded = || x.neg().unwrap().requires_grad();
    let mut waited = false;
    let mut task = pin!(no_grad_async(std::future::poll_fn(|_| {
        assert!(!is_recorded());
        if std::mem::replace(&mut waited, true) { Poll::Ready(()) } else { Poll::Pending }
    })));
    // Between the polls, this thread is another task's.
    while task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        assert!(is_recorded());
    }
    assert!(std::panic::catch_unwind(|| no_grad(|| panic!("on purpose"))).is_err());
    assert!(
        is_recorded()
            && no_grad(|| std::thread::scope(|scope| scope.spawn(is_recorded).join().unwrap()))
    );
}

#[test]
fn a_graph_100_000_ops_deep_runs_backward_and_drops() -> Result<()> {
    let device = cpu();
    let x = leaf(&[3.], &device);
    let deep = || (0..50_000).try_fold(x.clone(), |y, _| y.add(&x)?.relu());
    let work = || {
        drop(deep()?);
        deep()?.backward()
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .stack_size(256 << 10)
            .spawn_scoped(scope, work)
            .unwrap()
            .join()
            .unwrap()
    })?;
    assert_eq!((grad(&x), device.stats()?.tensors), (vec![50_001.], 2));
    Ok(())
}

#[test]
fn each_activation_is_freed_at_its_last_use_while_the_loss_is_held() -> Result<()> {
    const SIZE: u64 = 4 << 10;
    // Room for 20 weights and 20 activations, but not for 20 gradients beside both.
    let device = Device::cpu_with(&CpuOptions::default().memory_limit(46 * SIZE));
    let weights: Vec<_> = (0..20).map(|_| leaf(&[0.1; 1024], &device)).collect();
    let loss =
        weights[1..].iter().try_fold(weights[0].clone(), |x, weight| x.mul(weight))?.sum()?;
    assert!(device.memory()?.used > 38 * SIZE);
    loss.backward()?;
    device.sync()?;
    assert_eq!(device.memory()?.used, 40 * SIZE + 4);
    Ok(())
}

#[test]
fn inference_keeps_nothing_and_queues_nothing_more() -> Result<()> {
    let device = cpu();
    let x = leaf(&[1., 2.], &device);
    let run = |x: &Tensor| {
        let (before, y) = (device.stats()?, x.exp()?.pow(3)?.tanh()?);
        device.stats().map(|after| (after.ops - before.ops, after.tensors - before.tensors, y))
    };
    let (plain, unrecorded) = (run(&x.detach())?, no_grad(|| run(&x))?);
    assert_eq!((plain.1, unrecorded.1, unrecorded.2.requires_grad()), (1, 1, false));
    assert!(plain.0.max(unrecorded.0) <= 5 && run(&x)?.1 > 1);
    Ok(())
}

#[test]
fn a_custom_op_supplies_its_gradient_or_says_that_it_has_none() -> Result<()> {
    let rule = |inputs: &[TensorSpec], ()| {
        Ok(vec![TensorSpec::new([2], DType::Bool), inputs[0].clone(), inputs[0].clone()])
    };
    let powers = |_: &Device, inputs: &[Tensor], ()| {
        Ok(vec![inputs[0].gt(0)?, inputs[0].pow(2)?, inputs[0].pow(3)?])
    };
    let server = RemoteServer::new([cpu()])
        .with_custom_op(CustomOp::new("powers", rule, powers))
        .with_websocket("127.0.0.1:0")
        .start()?;
    let x = leaf(&[1., 2.], &server.device_strings()[0].parse()?);
    let call =
        || CustomOpClient::new(&x.device()).call("powers", &[&x], &(), &rule(&[(&x).into()], ())?);
    assert_fails(
        call()?[1].sum()?.backward(),
        Unsupported,
        r#"custom op "powers" has no gradient"#,
    );

    let kept = x.detach();
    let outputs = Tensor::with_gradient(call()?, &[&x], move |of| {
        Ok(vec![Some(((kept.mul(2) * &of[0])? + kept.square()?.mul(3) * &of[1])?)])
    });
    outputs[2].sum()?.backward()?;
    assert_eq!(grad(&x), [3., 12.]);
    let misfit =
        Tensor::with_gradient(call()?, &[&x], |of| Ok(vec![Some(of[0].pad(&[(0, 1)], 0)?)]));
    assert_fails(
        misfit[1].sum()?.backward(),
        InvalidUse,
        "a gradient of f32[3] does not fit its input",
    );
    Ok(())
}
