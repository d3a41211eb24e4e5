//! Training on servers.

use std::process::Stdio;

use teletensor::nn::{
    AdamW, DataParallel, Linear, Module, Optimizer, all_reduce, broadcast, mse_loss,
};
use teletensor::{DType, Device, Result, Tensor};
use tensor_testkit::{Server, Transport, clean_command, status_field};

use crate::moves::moves;

tensor_testkit::on_every_transport!(broadcast_and_all_reduce_go_from_server_to_server);

fn broadcast_and_all_reduce_go_from_server_to_server(transport: Transport) {
    let servers = [(); 3].map(|()| Server::start(transport, &[]));
    let devices = servers.each_ref().map(Server::connect);
    for len in [0, 5, 100_003] {
        let copies =
            broadcast(&Tensor::arange(0, len, 1, DType::I32, &devices[1]).unwrap(), &devices)
                .unwrap();
        let own: Vec<_> =
            (1..).zip(&copies).map(|(factor, copy)| copy.mul(factor).unwrap()).collect();
        for (sum, (copy, device)) in
            all_reduce(&own).unwrap().iter().zip(copies.iter().zip(&devices))
        {
            let is_right = sum
                .eq(&Tensor::arange(0, 6 * len, 6, DType::I32, device).unwrap())
                .unwrap()
                .all()
                .unwrap();
            assert!(is_right.item::<bool>().unwrap() && copy.device() == *device);
        }
    }
    assert!(
        devices
            .iter()
            .map(moves)
            .all(|[_, direct, through_client]| direct > 0 && through_client == 0)
    );
}

#[test]
fn uneven_shares_and_accumulated_batches_give_the_gradient_of_one_device() -> Result<()> {
    let servers = [(); 2].map(|()| Server::start(Transport::Ws, &[]));
    let gradient = |devices: &[Device]| {
        devices[0].manual_seed(1);
        let replicas = DataParallel::new(
            devices.iter().map(|device| Linear::new(4, 2, device)).collect::<Result<_>>()?,
        )?;
        for batch in [0.1, 0.3] {
            replicas.backward(5, |replica, rows| {
                let device = replica.named_parameters()[0].1.value().device();
                let x = Tensor::arange(0, 20, 1, DType::F32, &device)?
                    .mul(batch)?
                    .sin()?
                    .reshape([5, 4])?
                    .slice(0, rows)?;
                mse_loss(&replica.forward(&x)?, &x.narrow(1, 0, 2)?)
            })?;
        }
        replicas
            .replicas()
            .iter()
            .map(|replica| replica.named_parameters()[0].1.grad().unwrap().to_vec())
            .collect::<Result<Vec<Vec<f32>>>>()
    };
    let (one, two) =
        (gradient(&[servers[0].connect()])?, gradient(&servers.each_ref().map(Server::connect))?);
    assert!(
        two[0] == two[1] && one[0].iter().zip(&two[0]).all(|(a, b)| (a - b).abs() < 1e-6),
        "{one:?} and {two:?}"
    );
    Ok(())
}

/// The client of the next test. In a process of its own, no other test's memory counts.
#[test]
#[ignore = "a helper process, and no test by itself"]
fn client_of_10_000_steps() -> Result<()> {
    let server = Server::start(Transport::Ws, &[]);
    let device = server.connect();
    let model = vec![Linear::new(16, 32, &device)?, Linear::new(32, 16, &device)?];
    let mut optimizer = AdamW::new(model.named_parameters(), 1e-3)?;
    let mut train = |steps| {
        let mut losses = Vec::new();
        for _ in 0..steps {
            let x = Tensor::randn([8, 16], DType::F32, &device)?;
            let loss = mse_loss(&model[1].forward(&model[0].forward(&x)?.relu()?)?, &x)?;
            loss.backward().and(optimizer.step())?;
            losses = vec![loss.item::<f32>()?];
        }
        let resident =
            [std::process::id(), server.pid()].map(|pid| status_field(pid, "VmRSS").unwrap_or(0));
        Ok::<_, teletensor::Error>((losses[0], device.stats()?, device.memory()?.used, resident))
    };
    let (early, late) = (train(500)?, train(9500)?);
    println!(
        "resident bytes of client and server: {:?} after 500 steps, {:?} after 10,000",
        early.3, late.3
    );
    assert!(late.0 < early.0 / 10.0);
    assert_eq!((early.1.tensors, early.2), (late.1.tensors, late.2));
    assert!(early.3.into_iter().zip(late.3).all(|(early, late)| late <= early + (1 << 20)));
    // Each step's answer is its loss, and the optimizer has read nothing.
    assert!(late.1.bytes_received < 10_000 * 50, "{:?}", late.1);
    Ok(())
}

#[test]
fn over_10_000_steps_memory_is_flat_on_both_sides() {
    let mut client = clean_command(std::env::current_exe().unwrap());
    let output = client
        .args(["--ignored", "--nocapture", "client_of_10_000_steps"])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}
