//! Reserved loopback ports, and a TCP listener that can stop and resume to simulate outages.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::net::TcpSocket;

/// A loopback port that refuses connections until something listens on it.
///
/// It stays bound, so that the kernel cannot assign it to another test while its server is down.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        Self::bind(0)
    }

    /// Reserves the port `number`, or any free one for 0.
    pub fn bind(number: u16) -> Self {
        let socket = TcpSocket::new_v4().expect("open a socket");
        socket.set_reuseaddr(true).expect("share the port with its listener");
        socket.bind((Ipv4Addr::LOCALHOST, number).into()).expect("bind a loopback port");
        Self(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().expect("a bound socket has an address")
    }

    pub fn number(&self) -> u16 {
        self.address().port()
    }
}

/// Serves each connection on a separate thread.
pub struct Listener {
    port: Port,
    shared: Arc<ListenerState>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
}

struct ListenerState {
    handler: Box<dyn Fn(&TcpStream) + Send + Sync>,
    open_connections: Mutex<HashMap<usize, Arc<TcpStream>>>,
    accepted_count: AtomicUsize,
    is_stopping: AtomicBool,
}

impl Listener {
    pub fn start(port: Port, handler: impl Fn(&TcpStream) + Send + Sync + 'static) -> Self {
        let shared = ListenerState {
            handler: Box::new(handler),
            open_connections: Mutex::default(),
            accepted_count: 0.into(),
            is_stopping: false.into(),
        };
        let listener = Self { port, shared: Arc::new(shared), acceptor: Mutex::default() };
        listener.resume();
        listener
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The total number of connections accepted.
    pub fn connection_count(&self) -> usize {
        self.shared.accepted_count.load(Ordering::SeqCst)
    }

    /// Closes every open connection. New ones are still accepted.
    pub fn close_connections(&self) {
        for stream in self.shared.open_connections.lock().values() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Closes every connection and refuses new ones until [`resume`](Self::resume).
    pub fn stop(&self) {
        let Some(acceptor) = self.acceptor.lock().take() else { return };
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        // Only a connection wakes a blocked `accept`.
        let _ = TcpStream::connect(self.address());
        acceptor.join().expect("the accepting thread ends");
        self.close_connections();
    }

    pub fn resume(&self) {
        self.acceptor.lock().get_or_insert_with(|| {
            let socket = TcpListener::bind(self.address()).expect("listen on the reserved port");
            let shared = Arc::clone(&self.shared);
            shared.is_stopping.store(false, Ordering::SeqCst);
            thread::spawn(move || run_accept_loop(&socket, &shared))
        });
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run_accept_loop(socket: &TcpListener, shared: &Arc<ListenerState>) {
    for stream in socket.incoming().take_while(|_| !shared.is_stopping.load(Ordering::SeqCst)).flatten() {
        let _ = stream.set_nodelay(true);
        let stream = Arc::new(stream);
        let id = shared.accepted_count.fetch_add(1, Ordering::SeqCst);
        shared.open_connections.lock().insert(id, Arc::clone(&stream));
        let shared = Arc::clone(shared);
        thread::spawn(move || {
            (shared.handler)(&stream);
            shared.open_connections.lock().remove(&id);
        });
    }
}
