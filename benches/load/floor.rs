//! What it costs only to pass a paced delta from one socket to another, with nothing parsed or stored.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::table::{self, RUNS, spread};

const DELTAS: usize = 4000;
const FRAME: [u8; 200] = [b'x'; 200];

pub fn run() {
    table::head(["A bare copy between two sockets, 1 ms apart", "µs per delta"]);
    for (name, has_two_threads) in [("On one thread", false), ("Across two threads", true)] {
        let runs = Vec::from_iter((0..RUNS).map(|_| micros_per_delta(has_two_threads)));
        table::row(name, [spread(&runs)]);
    }
}

fn micros_per_delta(has_two_threads: bool) -> f64 {
    let ([mut dsh, input], [output, mut client]) = (connected(), connected());
    let (chunks, mut waiting) = mpsc::unbounded_channel();
    let reading = async move {
        let (mut input, mut buffer) = (tokio::net::TcpStream::from_std(input).unwrap(), [0; 4096]);
        while let count @ 1.. = input.read(&mut buffer).await.unwrap() {
            chunks.send(buffer[..count].to_vec()).unwrap();
        }
    };
    let writing = async move {
        let mut output = tokio::net::TcpStream::from_std(output).unwrap();
        while let Some(chunk) = waiting.recv().await {
            output.write_all(&chunk).await.unwrap();
        }
    };
    let copiers = match has_two_threads {
        true => vec![on_a_thread(reading), on_a_thread(writing)],
        false => vec![on_a_thread(async { _ = tokio::join!(reading, writing) })],
    };
    [&dsh, &client].iter().for_each(|socket| socket.set_nonblocking(false).unwrap());
    thread::spawn(move || {
        for _ in 0..DELTAS {
            dsh.write_all(&FRAME).unwrap();
            thread::sleep(Duration::from_millis(1));
        }
    });
    assert_eq!(client.read_to_end(&mut Vec::new()).unwrap(), DELTAS * FRAME.len());
    copiers.into_iter().map(|copier| copier.join().unwrap()).sum::<f64>() / DELTAS as f64
}

/// Neither end blocks.
fn connected() -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    [near, listener.accept().unwrap().0].map(|socket| {
        socket.set_nodelay(true).and(socket.set_nonblocking(true)).unwrap();
        socket
    })
}

/// The thread ends with its CPU time, in µs.
fn on_a_thread(work: impl Future<Output = ()> + Send + 'static) -> thread::JoinHandle<f64> {
    thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(work);
        let times = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
        times.split(' ').next().unwrap().parse::<f64>().unwrap() / 1000.0
    })
}
