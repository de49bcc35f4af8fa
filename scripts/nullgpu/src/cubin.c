/* Reads a cubin, which is an ELF file with sections of NVIDIA's own. */
#include <elf.h>

#include "nullgpu.h"

typedef struct {
  const uint8_t *bytes;
  size_t size;
} Section;

/* One record of an .nv.info section. In the sized format, `value` counts the bytes that follow. */
typedef struct {
  uint8_t format, attribute;
  uint16_t value;
  uint32_t words[];
} Record;

enum { SIZED_FORMAT = 4 };
enum { EIATTR_REQNTID = 0x10, EIATTR_KPARAM_INFO = 0x17, EIATTR_REGCOUNT = 0x2f };

size_t cubin_size(const void *image) {
  const Elf64_Ehdr *header = image;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != EM_CUDA) return 0;
  size_t after_sections = header->e_shoff + (size_t)header->e_shnum * header->e_shentsize;
  size_t after_segments = header->e_phoff + (size_t)header->e_phnum * header->e_phentsize;
  return after_sections < after_segments ? after_segments : after_sections;
}

int cubin_architecture(const void *image) {
  const Elf64_Ehdr *header = image;
  /* Version 8 of the ABI moved it to the second byte. */
  return (uint8_t)(header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0));
}

static Section find_section(const uint8_t *image, const char *kind, const char *kernel) {
  const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
  const Elf64_Shdr *table = (const Elf64_Shdr *)(image + header->e_shoff);
  const char *names = (const char *)image + table[header->e_shstrndx].sh_offset;
  char wanted[LONGEST_EVENT];
  snprintf(wanted, sizeof wanted, "%s%s", kind, kernel);
  for (const Elf64_Shdr *one = table; one < table + header->e_shnum; one++)
    if (strcmp(names + one->sh_name, wanted) == 0)
      return (Section){image + one->sh_offset, one->sh_size};
  return (Section){NULL, 0};
}

static void read_records(Section info, Kernel *kernel) {
  for (size_t at = 0; at < info.size; at += sizeof(Record)) {
    const Record *one = (const Record *)(info.bytes + at);
    if (one->format != SIZED_FORMAT) continue;
    at += one->value;
    if (one->attribute == EIATTR_REGCOUNT) {
      kernel->registers = one->words[1];
    } else if (one->attribute == EIATTR_REQNTID) {
      kernel->required_threads = one->words[0] * one->words[1] * one->words[2];
    } else if (one->attribute == EIATTR_KPARAM_INFO && (uint16_t)one->words[1] < MOST_PARAMETERS) {
      kernel->parameter_bytes[(uint16_t)one->words[1]] = one->words[2] >> 18;
      kernel->parameter_count++;
    }
  }
}

const char *cubin_kernel_name(const void *image, unsigned number) {
  const Elf64_Ehdr *header = image;
  const Elf64_Shdr *table = (const Elf64_Shdr *)((const char *)image + header->e_shoff);
  const char *names = (const char *)image + table[header->e_shstrndx].sh_offset;
  for (const Elf64_Shdr *one = table; one < table + header->e_shnum; one++)
    if (strncmp(names + one->sh_name, ".text.", 6) == 0 && number-- == 0)
      return names + one->sh_name + 6;
  return NULL;
}

bool cubin_kernel(const void *image, const char *name, Kernel *kernel) {
  Section text = find_section(image, ".text.", name);
  *kernel = (Kernel){.instructions = hash_bytes(0, text.bytes, text.size)};
  read_records(find_section(image, ".nv.info", ""), kernel);
  read_records(find_section(image, ".nv.info.", name), kernel);
  return text.bytes;
}
