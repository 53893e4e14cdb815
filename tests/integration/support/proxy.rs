//! A loopback proxy in front of dsh or a database, which can cut the link.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Default)]
struct State {
    target: u16,
    down: bool,
    /// A connection is dropped when its request holds this text, before or after passing that on.
    trap: Option<(&'static str, bool)>,
    open: Vec<TcpStream>,
}

pub struct Proxy {
    pub port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: Arc::default() };
        proxy.redirect(target);
        let state = proxy.state.clone();
        thread::spawn(move || {
            for near in listener.incoming().map_while(Result::ok) {
                let mut current = state.lock().unwrap();
                let Some(far) = TcpStream::connect(("127.0.0.1", current.target))
                    .ok()
                    .filter(|_| !current.down)
                else {
                    continue;
                };
                let copy = |stream: &TcpStream| stream.try_clone().unwrap();
                current.open.extend([copy(&near), copy(&far)]);
                for (from, to) in [(copy(&near), copy(&far)), (far, near)] {
                    let state = state.clone();
                    thread::spawn(move || pump(from, to, &state));
                }
            }
        });
        proxy
    }

    /// As when a name gets another address, connections that are open stay where they are.
    pub fn redirect(&self, target: u16) {
        self.state.lock().unwrap().target = target;
    }

    /// Drops every connection, and refuses new ones until `mend`.
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        state.down = true;
        for stream in state.open.drain(..) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn mend(&self) {
        self.state.lock().unwrap().down = false;
    }

    /// The next call of `method` never reaches dsh.
    pub fn lose_request(&self, method: &'static str) {
        self.state.lock().unwrap().trap = Some((method, false));
    }

    /// The next call of `method` reaches dsh, and its caller never learns that.
    pub fn lose_response(&self, method: &'static str) {
        self.state.lock().unwrap().trap = Some((method, true));
    }

    pub fn has_sprung(&self) -> bool {
        self.state.lock().unwrap().trap.is_none()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream, state: &Mutex<State>) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let chunk = &buffer[..count];
        let names =
            |method| String::from_utf8_lossy(chunk).contains(&format!(r#""method":"{method}""#));
        let trap = state.lock().unwrap().trap.take_if(|(method, _)| names(*method));
        if let Some((_, passes)) = trap {
            let _ = from.shutdown(Shutdown::Both);
            if passes && to.write_all(chunk).is_ok() {
                // The other direction closes dsh's side, once dsh has answered.
                return;
            }
            break;
        }
        if to.write_all(chunk).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
