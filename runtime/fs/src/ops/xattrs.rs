//! Extended attributes.
//!
//! The host's kernel obeys `trusted.*` and `security.*`, so a guest must not write them freely.
//! The guest's `trusted.*`, which its overlayfs needs, is stored under a prefix in `user.*`. Of the
//! rest, it may write only ACLs and file capabilities.

use std::ffi::{CStr, CString};

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::{Answer, Request};
use crate::Result;
use crate::abi::{NAME_MAX, SETXATTR_ACL_KILL_SGID, SetxattrExt, SetxattrIn, Size, feature};
use crate::backend::Update;
use crate::coherence::Echo;
use crate::nodes::NodeId;
use crate::state::State;

const DISGUISE: &[u8] = b"user.pvisor.";
const TRUSTED: &[u8] = b"trusted.";
/// Means nothing in the guest, and hiding it leaves most files with no attribute to ask for.
const HOST_LABEL: &[u8] = b"security.selinux";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const WRITABLE: [&[u8]; 3] = [ACCESS_ACL, b"system.posix_acl_default", b"security.capability"];
const MAX_VALUE: u32 = 65536;

fn is_disguised(name: &[u8]) -> bool {
    name.strip_prefix(DISGUISE).is_some_and(|rest| rest.starts_with(TRUSTED))
}

fn host_name(name: &CStr, writing: bool) -> Result<CString> {
    match name.to_bytes() {
        bytes if bytes.starts_with(TRUSTED) => {
            CString::new([DISGUISE, bytes].concat()).map_err(|_| Errno::INVAL)
        }
        // Else any user in the guest could forge a trusted attribute.
        bytes if is_disguised(bytes) => Err(if writing { Errno::PERM } else { Errno::NODATA }),
        HOST_LABEL if !writing => Err(Errno::NODATA),
        bytes if !writing || bytes.starts_with(b"user.") || WRITABLE.contains(&bytes) => {
            Ok(name.to_owned())
        }
        _ => Err(Errno::OPNOTSUPP),
    }
}

/// The guest's view of a list of the host's names, each followed by a NUL.
pub fn shown_xattrs(names: &[u8]) -> Vec<u8> {
    names
        .split_inclusive(|byte| *byte == 0)
        .filter(|name| !name.starts_with(TRUSTED) && name.strip_suffix(&[0]) != Some(HOST_LABEL))
        .flat_map(|name| if is_disguised(name) { &name[DISGUISE.len()..] } else { name })
        .copied()
        .collect()
}

/// A request with no room asks for the size.
fn sized_reply(bytes: Vec<u8>, room: u32) -> Result<Answer> {
    match room as usize {
        0 => Ok(Answer::of(&Size { size: bytes.len() as u32, padding: 0 })),
        room if room < bytes.len() => Err(Errno::RANGE),
        _ => Ok(Answer::Bytes(bytes)),
    }
}

impl State {
    pub(super) fn getxattr(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let room = request.input.read::<Size>()?.size;
        let name = host_name(&request.input.string(NAME_MAX)?, false)?;
        match self.object(request.header.node)?.xattr(&name) {
            // The kernel fails a permission check if it cannot read the ACL.
            Err(Errno::OPNOTSUPP) if name.to_bytes() == ACCESS_ACL => Err(Errno::NODATA),
            value => sized_reply(value?, room),
        }
    }

    pub(super) fn listxattr(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let room = request.input.read::<Size>()?.size;
        let names = self.object(request.header.node)?.xattr_names()?;
        sized_reply(shown_xattrs(&names), room)
    }

    pub(super) fn setxattr(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let (id, SetxattrIn { size, flags }) = (request.header.node, request.input.read()?);
        let extension = match self.has_feature(feature::SETXATTR_EXT) {
            true => request.input.read()?,
            false => SetxattrExt::default(),
        };
        let name = host_name(&request.input.string(NAME_MAX)?, true)?;
        if size > MAX_VALUE {
            return Err(Errno::TOOBIG);
        }
        let value = request.input.bytes(size as usize)?;
        let update = Update::SetXattr(&name, &value, XattrFlags::from_bits_retain(flags));
        self.change_xattr(id, &name, update, extension.flags & SETXATTR_ACL_KILL_SGID != 0)
    }

    pub(super) fn removexattr(&mut self, mut request: Request<'_>) -> Result<Answer> {
        let name = host_name(&request.input.string(NAME_MAX)?, true)?;
        self.change_xattr(request.header.node, &name, Update::RemoveXattr(&name), false)
    }

    fn change_xattr(
        &mut self,
        id: NodeId,
        name: &CStr,
        update: Update<'_>,
        drop_setgid: bool,
    ) -> Result<Answer> {
        self.check_writable(id)?;
        let object = self.object(id)?;
        object.update(update)?;
        if drop_setgid {
            object.update(Update::Mode(object.stat()?.mode & !libc::S_ISGID))?;
        }
        self.hear_except(vec![Echo::Attributes(id)]);
        // An ACL changes the mode, and the guest knows to ask for it.
        if name.to_bytes() == ACCESS_ACL {
            self.restamp(id, &object)?;
        } else {
            self.refresh(id, &object)?;
        }
        Ok(Answer::EMPTY)
    }
}
