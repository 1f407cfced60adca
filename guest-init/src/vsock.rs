//! Stream sockets to the host.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::sys::check;

type AddressCall = unsafe extern "C" fn(i32, *const libc::sockaddr, libc::socklen_t) -> i32;

fn socket_at(call: AddressCall, cid: u32, port: u32) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK as _,
        svm_reserved1: 0,
        svm_port: port,
        svm_cid: cid,
        svm_zero: [0; 4],
    };
    let length = size_of_val(&address) as libc::socklen_t;
    // SAFETY: `call` is bind or connect, which read `length` bytes of `address`.
    check(unsafe { call(socket.as_raw_fd(), (&raw const address).cast(), length) }.into())?;
    Ok(socket)
}

pub fn listen(port: u32) -> io::Result<OwnedFd> {
    let socket = socket_at(libc::bind, libc::VMADDR_CID_ANY, port)?;
    net::listen(&socket, 1024)?;
    Ok(socket)
}

pub fn accept(listener: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::retry_on_intr(|| net::accept_with(listener, SocketFlags::CLOEXEC))?)
}

pub fn connect(port: u32) -> io::Result<OwnedFd> {
    socket_at(libc::connect, libc::VMADDR_CID_HOST, port)
}
