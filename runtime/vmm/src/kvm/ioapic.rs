//! An I/O APIC for edge-triggered pins, after Intel's 82093AA datasheet.
//!
//! KVM has one, but it comes with a PIC that Linux spends time on, and an irqfd reaches it only by
//! way of a kernel worker. Here each unmasked pin is an MSI route, which KVM delivers within the
//! device's own write to the irqfd. This code runs only when the guest programs a pin.

use std::io;

use kvm_bindings::{
    KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_msi,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use crate::layout::{FIRST_IRQ, MAX_DEVICES};

pub const BASE: u64 = 0xfec0_0000;
pub const LEN: u64 = 0x20;
pub const ID: u8 = 0;
pub const VERSION: u8 = 0x11;
const PINS: usize = FIRST_IRQ as usize + MAX_DEVICES;

const SELECT: u64 = 0;
const WINDOW: u64 = 0x10;
const VERSION_REGISTER: u8 = 1;
const FIRST_PIN_REGISTER: u8 = 0x10;

const VECTOR_AND_MODE: u32 = 0x7ff;
const LOGICAL: u32 = 1 << 11;
/// Delivery status and remote IRR, which an edge-triggered pin leaves clear.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;
const MASKED: u32 = 1 << 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct IoApic {
    selected: u8,
    /// The low and high words of each redirection entry.
    pins: [[u32; 2]; PINS],
}

impl IoApic {
    pub fn new() -> Self {
        Self { selected: 0, pins: [[MASKED, 0]; PINS] }
    }

    /// The pin and word that are selected.
    fn selection(&self) -> Option<(usize, usize)> {
        let index = usize::from(self.selected.checked_sub(FIRST_PIN_REGISTER)?);
        (index / 2 < PINS).then_some((index / 2, index % 2))
    }

    pub fn read(&self, offset: u64) -> u32 {
        match (offset, self.selection()) {
            (SELECT, _) => self.selected.into(),
            (WINDOW, Some((pin, word))) => self.pins[pin][word],
            (WINDOW, _) if self.selected == VERSION_REGISTER => {
                (PINS as u32 - 1) << 16 | u32::from(VERSION)
            }
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, value: u32, vm: &VmFd) -> io::Result<()> {
        match (offset, self.selection()) {
            (SELECT, _) => self.selected = value as u8,
            (WINDOW, Some((pin, word))) => {
                let before = self.message(pin);
                self.pins[pin][word] = value & !READ_ONLY;
                if self.message(pin) != before {
                    return self.install_routes(vm);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The address and data of the MSI that a pin sends.
    fn message(&self, pin: usize) -> Option<(u32, u32)> {
        let [low, high] = self.pins[pin];
        let address = 0xfee0_0000 | (high >> 24) << 12 | u32::from(low & LOGICAL != 0) << 2;
        (low & MASKED == 0).then_some((address, low & VECTOR_AND_MODE))
    }

    pub fn install_routes(&self, vm: &VmFd) -> io::Result<()> {
        let route = |pin| {
            let (address_lo, data) = self.message(pin)?;
            let (gsi, type_) = (pin as u32, KVM_IRQ_ROUTING_MSI);
            let mut route = kvm_irq_routing_entry { gsi, type_, ..Default::default() };
            route.u.msi = kvm_irq_routing_msi { address_lo, data, ..Default::default() };
            Some(route)
        };
        let routes: Vec<_> = (0..PINS).filter_map(route).collect();
        Ok(vm.set_gsi_routing(&KvmIrqRouting::from_entries(&routes).map_err(io::Error::other)?)?)
    }
}
