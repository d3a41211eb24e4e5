//! AMX's eight tile registers, each 16 rows of 64 bytes. Rust has no stable intrinsics for them.

use std::arch::asm;
use std::arch::x86_64::{__cpuid, __cpuid_count};
use std::sync::LazyLock;

/// Whether the CPU has tiles of `bf16`, and the system lets this process use them.
pub fn is_usable() -> bool {
    const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
    static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
        let has_leaf = __cpuid(0).eax >= 7;
        has_leaf && __cpuid_count(7, 0).edx & BF16_AND_TILES == BF16_AND_TILES && ask_the_system()
    });
    *IS_USABLE
}

/// Linux saves the tiles' 8 KiB only for a process that has asked it to.
#[cfg(target_os = "linux")]
fn ask_the_system() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn ask_the_system() -> bool {
    false
}

/// This thread's tiles, set up until it is dropped. The compiler never uses them by itself.
pub struct Tiles(());

impl Tiles {
    /// # Safety
    /// [`is_usable`] has said so, and the thread has no other `Tiles`.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        /// The palette, and from byte 16 each tile's width in two bytes, and from byte 48 its rows.
        static CONFIG: [u8; 64] = {
            let mut bytes = [0; 64];
            bytes[0] = 1;
            let mut tile = 0;
            while tile < 8 {
                bytes[16 + 2 * tile] = 64;
                bytes[48 + tile] = 16;
                tile += 1;
            }
            bytes
        };
        // SAFETY: the caller vouches for the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &CONFIG, options(nostack, readonly)) };
        Self(())
    }

    #[inline(always)]
    pub fn zero<const TILE: u8>(&self) {
        // SAFETY: the tiles are set up.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags)) };
    }

    /// # Safety
    /// `from` has 16 rows of 16 words, `pitch` words apart.
    #[inline(always)]
    pub unsafe fn load<const TILE: u8>(&self, from: *const f32, pitch: usize) {
        // SAFETY: the tiles are set up, and the caller vouches for the rows.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 4]", const TILE, in(reg) from, in(reg) pitch,
                options(nostack, readonly, preserves_flags));
        }
    }

    /// # Safety
    /// As for [`load`](Self::load).
    #[inline(always)]
    pub unsafe fn store<const TILE: u8>(&self, to: *mut f32, pitch: usize) {
        // SAFETY: the tiles are set up, and the caller vouches for the rows.
        unsafe {
            asm!("tilestored [{} + {} * 4], tmm{}", in(reg) to, in(reg) pitch, const TILE,
                options(nostack, preserves_flags));
        }
    }

    /// Adds the product of `A` and `B`, whose words are pairs of `bf16`, to the `f32` of `SUMS`.
    #[inline(always)]
    pub fn add_product<const SUMS: u8, const A: u8, const B: u8>(&self) {
        // SAFETY: the tiles are set up.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B,
                options(nostack, nomem, preserves_flags));
        }
    }
}

impl Drop for Tiles {
    /// A thread without tiles is cheaper to switch.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the CPU has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}
