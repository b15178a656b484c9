"""Tiny generated stand-ins for the named datasets, each in its official layout and with real class names.

An image's colour and stripes follow from its class name, so the classes can be learned and agree between datasets.
"""

import pickle
import zlib

import numpy as np
from PIL import Image

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR100 = ["apple", "aquarium_fish", "baby", "bear", "beaver", "bed", "bee", "beetle", "bicycle", "train"]
TINY = {  # unsorted, like the real wnids.txt
    "n07749582": "lemon",
    "n04275548": "spider web, spider's web",
    "n01443537": "goldfish, Carassius auratus",
    "n04067472": "reel",
    "n02802426": "basketball",
    "n07873807": "pizza, pizza pie",
    "n04146614": "school bus",
    "n04507155": "umbrella",
    "n01944390": "snail",
    "n07753592": "banana",
}
IMAGENET100 = ["n01443537", "n01484850", "n01494475", "n01498041"]
TEST_SETS = {  # the last of each is not in TinyImageNet
    "imagenet-r": ["n01443537", "n02802426", "n07749582", "n07753592", "n01484850"],
    "imagenet-a": ["n01944390", "n04146614", "n07749582", "n01498041"],
    "imagenet-o": ["n04067472", "n07873807", "n01704323"],
}
PACS = ["dog", "elephant", "giraffe"]
OFFICEHOME = ["Alarm_Clock", "Backpack", "Drill"]
DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]
DOMAINNET = ["aircraft_carrier", "airplane", "apple", "The_Eiffel_Tower"]
DN4IL = DOMAINNET[:3]
CUB = ["Black_footed_Albatross", "Laysan_Albatross", "Sooty_Albatross"]
CARS = ["Acura RL Sedan 2012", "AM General Hummer SUV 2000", "Ram C/V Cargo Van Minivan 2012"]
AIRCRAFT = ["707-320", "Cessna 172", "F/A-18"]


def picture(name, seed, size=16):
    """uint8 [size, size, 3]: the look of the class `name`, with noise drawn from `seed`."""
    look = np.random.default_rng(zlib.crc32(name.encode()))
    noise = np.random.default_rng(zlib.crc32(f"{name} {seed}".encode()))
    y, x = np.mgrid[:size, :size] / size
    stripes = np.sin(2 * np.pi * (look.integers(4) * x + look.integers(1, 4) * y))[..., None]
    pixels = look.uniform(50, 205, 3) + 40 * stripes + noise.normal(0, 8, (size, size, 3))
    pixels[0] += noise.choice([-50, 50], (size, 1))  # so that no two are copies of one picture
    return pixels.clip(0, 255).astype(np.uint8)


def write_image(path, name, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(name, "/".join(path.parts[-3:]) if seed is None else seed)).save(path)


def write_lines(path, lines, end="\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", newline=end)


def write_class_folders(folder, classes, count=8, suffix=".jpg"):
    for name in classes:
        for i in range(count):
            write_image(folder / name / f"{i}{suffix}", name)
    return folder


def _write_cifar(folder, classes, meta, counts, label):
    folder.mkdir(parents=True)
    (folder / meta).write_bytes(pickle.dumps({f"{label}_names": classes}))
    for file, count in counts.items():
        labels = list(range(len(classes))) * count
        data = [picture(classes[y], f"{file} {i}", 32).transpose(2, 0, 1).ravel() for i, y in enumerate(labels)]
        (folder / file).write_bytes(pickle.dumps({"data": np.stack(data), f"{label}s": labels}))
    return folder


def write_cifar10(root):
    counts = {f"data_batch_{i}": 10 for i in range(1, 6)} | {"test_batch": 4}
    return _write_cifar(root / "cifar-10-batches-py", CIFAR10, "batches.meta", counts, "label")


def write_cifar100(root):
    return _write_cifar(root / "cifar-100-python", CIFAR100, "meta", {"train": 8, "test": 4}, "fine_label")


def write_tinyimagenet(root):
    folder = root / "tiny-imagenet-200"
    write_lines(folder / "wnids.txt", TINY)
    write_lines(folder / "words.txt", [f"{wnid}\t{words}" for wnid, words in sorted(TINY.items())])
    for wnid in TINY:
        for i in range(8):
            write_image(folder / "train" / wnid / "images" / f"{wnid}_{i}.JPEG", wnid)
    val = {f"val_{i}.JPEG": wnid for i, wnid in enumerate(sorted(TINY) * 3)}
    write_lines(folder / "val/val_annotations.txt", [f"{name}\t{wnid}\t0\t0\t15\t15" for name, wnid in val.items()])
    for name, wnid in val.items():
        write_image(folder / "val/images" / name, wnid)
    return folder


def write_imagenet100(root):
    write_class_folders(root / "imagenet100/train", IMAGENET100, 8, ".JPEG")
    return write_class_folders(root / "imagenet100/val", IMAGENET100, 3, ".JPEG").parent


def write_test_sets(root):
    for name, wnids in TEST_SETS.items():
        write_lines(write_class_folders(root / name, wnids, 3, " art.jpg") / "README.txt", wnids)


def celeba_faces():
    """(file, partition, male, blond): each of the four groups has 1, 8 and 4 faces in partitions 0, 1 and 2."""
    faces = [(part, male, blond) for part in [0] + [1] * 8 + [2] * 4 for male in (1, -1) for blond in (1, -1)]
    return [(f"{i:06}.jpg", *face) for i, face in enumerate(faces, 1)]


def write_celeba(root):
    folder, faces = root / "celeba", celeba_faces()
    rows = [f"{file} -1 {blond:2} {male:2}  1" for file, _, male, blond in faces]
    write_lines(folder / "list_attr_celeba.txt", [len(faces), "Bald Blond_Hair Male Young ", *rows], "\r\n")
    write_lines(folder / "list_eval_partition.txt", [f"{file} {part}" for file, part, _, _ in faces])
    for file, _, male, _ in faces:
        write_image(folder / "img_align_celeba" / file, "male" if male == 1 else "female")
    return folder


def write_pacs(root):
    for domain in ("art_painting", "cartoon", "photo", "sketch"):
        write_class_folders(root / "PACS" / domain, PACS)
    return root / "PACS"


def write_officehome(root):
    for domain in ("Art", "Clipart", "Product", "Real World"):
        write_class_folders(root / "OfficeHomeDataset_10072016" / domain, OFFICEHOME)
    return root / "OfficeHomeDataset_10072016"


def _write_domain_lists(folder, classes):
    for domain in DOMAINS:
        for split, files in (("train", range(6)), ("test", range(6, 8))):
            lines = [f"{domain}/{name}/{i}.jpg {label}" for label, name in enumerate(classes) for i in files]
            write_lines(folder / f"{domain}_{split}.txt", lines)
    return folder


def write_domainnet(root):
    for domain in DOMAINS:
        write_class_folders(root / "domainnet" / domain, DOMAINNET)
    return _write_domain_lists(root / "domainnet", DOMAINNET)


def write_dn4il(root):
    if not (root / "domainnet").exists():
        write_domainnet(root)
    return _write_domain_lists(root / "dn4il", DN4IL)


def write_cub(root):
    folder = root / "CUB_200_2011"
    birds = list(enumerate([(y, name, i) for y, name in enumerate(CUB, 1) for i in range(12)], 1))
    write_lines(folder / "classes.txt", [f"{y} {y:03}.{name}" for y, name in enumerate(CUB, 1)])
    write_lines(folder / "images.txt", [f"{n} {y:03}.{name}/{name}_{i}.jpg" for n, (y, name, i) in birds])
    write_lines(folder / "image_class_labels.txt", [f"{n} {y}" for n, (y, _, _) in birds])
    write_lines(folder / "train_test_split.txt", [f"{n} {int(i % 3 > 0)}" for n, (_, _, i) in birds])
    for _, (y, name, i) in birds:
        write_image(folder / f"images/{y:03}.{name}/{name}_{i}.jpg", name)
    return folder


def write_cars(root):
    from scipy.io import savemat

    folder = root / "stanford_cars"
    (folder / "devkit").mkdir(parents=True)
    savemat(folder / "devkit/cars_meta.mat", {"class_names": np.array(CARS, object)})
    for split, count, file in (("train", 8, "devkit/cars_train_annos"), ("test", 4, "cars_test_annos_withlabels")):
        cars = [(i % len(CARS) + 1, f"{i + 1:05}.jpg") for i in range(count * len(CARS))]
        savemat(folder / f"{file}.mat", {"annotations": np.array(cars, [("class", "O"), ("fname", "O")])})
        for label, name in cars:
            write_image(folder / f"cars_{split}" / name, CARS[label - 1])
    return folder


def write_aircraft(root):
    folder = root / "fgvc-aircraft-2013b/data"
    write_lines(folder / "variants.txt", AIRCRAFT)
    for split, first, count in (("trainval", 100, 8), ("test", 200, 4)):
        planes = {f"{i:07}": name for i, name in enumerate(AIRCRAFT * count, first)}
        write_lines(folder / f"images_variant_{split}.txt", [f"{image} {name}" for image, name in planes.items()])
        for image, name in planes.items():
            write_image(folder / "images" / f"{image}.jpg", name)
    return folder.parent


WRITERS = {
    "cifar10": write_cifar10,
    "cifar100": write_cifar100,
    "tinyimagenet": write_tinyimagenet,
    "imagenet100": write_imagenet100,
    "celeba": write_celeba,
    "pacs": write_pacs,
    "officehome": write_officehome,
    "domainnet": write_domainnet,
    "dn4il": write_dn4il,
    "cub": write_cub,
    "cars": write_cars,
    "aircraft": write_aircraft,
}


def write_standins(root):
    """Fill `root` so that it serves as --data for every named dataset and test set."""
    for write in WRITERS.values():
        write(root)
    write_test_sets(root)
    return root
