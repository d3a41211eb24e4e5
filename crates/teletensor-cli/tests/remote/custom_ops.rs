//! Ops that a server's own code provides.

use teletensor::{
    CustomOp, CustomOpClient, DType, Device, Error, RemoteServer, RunningServer, Tensor, TensorSpec,
};

use crate::{assert_fails, assert_works};

/// A server whose op `divide` gives a quotient and a remainder, unless its divisor says to misbehave.
fn server() -> (RunningServer, Device) {
    let rule = |inputs: &[TensorSpec], _: i32| match inputs {
        [x] => Ok(vec![x.clone(), x.clone()]),
        _ => Err(Error::invalid("it takes one input")),
    };
    let handler = |_: &Device, inputs: &[Tensor], divisor: i32| match divisor {
        -1 => panic!("on purpose"),
        -2 => Ok(vec![inputs[0].sum()?]),
        _ => Ok(vec![inputs[0].floor_divide(divisor)?, inputs[0].remainder(divisor)?]),
    };
    let server = RemoteServer::new([Device::cpu()]).with_websocket("127.0.0.1:0");
    let server = server.with_custom_op(CustomOp::new("divide", rule, handler)).start().unwrap();
    let device = server.device_strings()[0].parse().unwrap();
    (server, device)
}

#[test]
fn a_chain_of_calls_costs_no_round_trip() {
    let (_server, device) = server();
    let (ops, x) = (
        CustomOpClient::new(&device),
        Tensor::from_vec(vec![1 << 30, 7 << 20], [2], &device).unwrap(),
    );
    let (specs, before) = ([(&x).into(), (&x).into()], device.stats().unwrap().bytes_received);
    let halved = (0..20).fold(x, |x, _| ops.call("divide", &[&x], &2, &specs).unwrap().remove(0));
    assert_eq!(halved.to_vec::<i32>().unwrap(), [1 << 10, 7]);
    // The read and the counters take most of these. Twenty answers would not fit in the rest.
    assert!(device.stats().unwrap().bytes_received - before < 150);
}

#[test]
fn whatever_goes_wrong_in_a_call_poisons_its_outputs_and_nothing_else() {
    let (_server, device) = server();
    let (ops, x) =
        (CustomOpClient::new(&device), Tensor::from_vec(vec![5, 6], [2], &device).unwrap());
    let (right, wrong) = ([(&x).into(), (&x).into()], [TensorSpec::new([3], DType::I32)]);
    let calls = [
        (ops.call("multiply", &[&x], &2, &right), r#"no such op, only ["divide"]"#),
        (ops.call("divide", &[&x], &-1, &right), "it panicked: on purpose"),
        (ops.call("divide", &[&x], &-2, &right), "its handler gives (i64[])"),
        (ops.call("divide", &[&x], &0, &right), "division by zero"),
        (
            ops.call("divide", &[&x], &2, &wrong),
            "its rule gives (i32[2], i32[2]), and the caller expects (i32[3])",
        ),
        (ops.call("divide", &[&x, &x], &2, &right), "it takes one input"),
        (ops.call("divide", &[&x], &"two", &right), "its arguments are not a i32"),
    ];
    for (outputs, words) in calls {
        outputs.unwrap().iter().for_each(|output| assert_fails(output.to_vec::<i32>(), words));
    }
    assert_fails(ops.call("divide", &[&x], &vec![0u8; 70_000], &right), "past the limit");
    assert_eq!(ops.call("divide", &[&x], &4, &right).unwrap()[1].to_vec::<i32>().unwrap(), [1, 2]);
    assert_works(&device);
}
