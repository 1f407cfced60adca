//! Takes terminals on a console socket and reads them, as an engine would. runc's suite calls it in
//! place of its own `recvtty`:
//!
//! `console-sink [--no-stdin] --pid-file FILE --mode null|single SOCKET`

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

fn main() -> io::Result<()> {
    let args: Vec<_> = std::env::args().collect();
    let value =
        |flag| args.iter().skip_while(|arg| *arg != flag).nth(1).ok_or(io::ErrorKind::InvalidInput);
    let shows_output = value("--mode")? == "single";
    std::fs::write(value("--pid-file")?, std::process::id().to_string())?;
    for client in UnixListener::bind(&args[args.len() - 1])?.incoming() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(client?, &mut [IoSliceMut::new(&mut [0; 256])], &mut control, RecvFlags::empty())?;
        let Some(RecvAncillaryMessage::ScmRights(fds)) = control.drain().next() else { continue };
        for mut master in fds.map(File::from) {
            std::thread::spawn(move || {
                let mut output: Box<dyn Write> =
                    if shows_output { Box::new(io::stdout()) } else { Box::new(io::sink()) };
                io::copy(&mut master, &mut output)
            });
        }
    }
    Ok(())
}
