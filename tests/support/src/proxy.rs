//! A loopback TCP proxy that injects faults into one test's connections to a shared server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use parking_lot::Mutex;

use crate::net::{Listener, Port};

/// What the proxy does with the bytes of one read.
#[derive(Clone, Copy, PartialEq)]
pub enum ProxyAction {
    Forward,
    /// Closes the connection without forwarding the bytes.
    Disconnect,
    /// Forwards the bytes, then closes the connection instead of forwarding the response.
    DropResponse,
    /// Discards these and all later bytes, and keeps the connection open.
    Blackhole,
}

type Rule = Box<dyn FnMut(&[u8]) -> ProxyAction + Send>;

#[derive(Default)]
struct Rules {
    requests: Mutex<Option<Rule>>,
    responses: Mutex<Option<Rule>>,
}

/// Dereferences to a [`Listener`], which can close all connections, stop and resume.
pub struct Proxy {
    listener: Listener,
    rules: Arc<Rules>,
}

impl Proxy {
    pub fn start(port: u16) -> Self {
        let rules = Arc::new(Rules::default());
        let shared = Arc::clone(&rules);
        let listener = Listener::start(Port::reserve(), move |client| {
            let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { return };
            let _ = server.set_nodelay(true);
            let should_drop_response = AtomicBool::new(false);
            thread::scope(|scope| {
                scope.spawn(|| relay(&server, client, &shared.responses, &should_drop_response));
                relay(client, &server, &shared.requests, &should_drop_response);
            });
        });
        Self { listener, rules }
    }

    pub fn port(&self) -> u16 {
        self.listener.address().port()
    }

    /// Applies `rule` to each later read from a client.
    pub fn on_request(&self, rule: impl FnMut(&[u8]) -> ProxyAction + Send + 'static) {
        *self.rules.requests.lock() = Some(Box::new(rule));
    }

    /// Applies `rule` to each later read from the server.
    pub fn on_response(&self, rule: impl FnMut(&[u8]) -> ProxyAction + Send + 'static) {
        *self.rules.responses.lock() = Some(Box::new(rule));
    }
}

impl Deref for Proxy {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, rule: &Mutex<Option<Rule>>, should_drop_response: &AtomicBool) {
    let mut buffer = vec![0; 64 << 10];
    let mut is_discarding = false;
    // Only the opposite direction closes the connection after `DropResponse`.
    let mut is_request_side = false;
    while let Ok(byte_count @ 1..) = from.read(&mut buffer) {
        let bytes = &buffer[..byte_count];
        if !is_request_side && should_drop_response.load(Ordering::SeqCst) {
            break;
        }
        match rule.lock().as_mut().map_or(ProxyAction::Forward, |rule| rule(bytes)) {
            ProxyAction::Forward => {}
            ProxyAction::Disconnect => break,
            ProxyAction::DropResponse => {
                is_request_side = true;
                should_drop_response.store(true, Ordering::SeqCst);
            }
            ProxyAction::Blackhole => is_discarding = true,
        }
        if !is_discarding && to.write_all(bytes).is_err() {
            break;
        }
    }
    let _ = from.shutdown(Shutdown::Both);
    let _ = to.shutdown(Shutdown::Both);
}
