"""The jobs that ship with Lockstep. Each uses only public names, so each is also an example."""

BUILT_IN = {
    "digits": "lockstep.recipes.digits:Digits",
    "nice": "lockstep.recipes.nice:Nice",
    "cifar10": "lockstep.recipes.cifar10:Cifar10",
    "finetune": "lockstep.recipes.finetune:Finetune",
    "classify": "lockstep.recipes.classify:Classify",
    "motion": "lockstep.recipes.motion.recipe:Motion",
}
