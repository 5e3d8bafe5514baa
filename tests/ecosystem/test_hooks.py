"""The hooks of libraries that are too heavy for every change. Tests import them, so collecting needs none."""

import importlib
import os
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from hooks import conftest as shared

import tensorkeep

pytestmark = [pytest.mark.ecosystem, pytest.mark.filterwarnings("ignore")]

store, track, run = shared.store, shared.track, shared.run
files_of, exported, snapshot = shared.files_of, shared.exported, shared.snapshot

X = np.random.default_rng(0).normal(size=(40, 2)).astype("float32")
Y = X @ np.array([1, -2], "float32")
COMMIT = "a" * 40


@pytest.mark.parametrize("library", ["catboost", "diffusers", "fastai", "sentence_transformers", "tensorflow"])
def test_hooks_go_on_when_the_library_is_imported(python, library):
    python(f"""
        import importlib, sys, tensorkeep

        run = tensorkeep.track(store="store")
        assert "{library}" not in sys.modules
        if "{library}" == "fastai":
            vars(importlib.import_module("torch.jit")).setdefault("script", lambda function: function)
        functions = [function for function in run.hooks if function.startswith("{library}.")]
        for function in functions:
            importlib.import_module(function.partition(":")[0])
        assert {{run.hooks[function] for function in functions}} == {{"active"}}, run.hooks
    """)


class TestSentenceTransformers:
    SENTENCES = ("a cat sat", "the dog ran")

    @pytest.fixture
    def st(self):
        return importlib.import_module("sentence_transformers")

    @pytest.fixture
    def make(self, st, store):
        """Builds a model of the given class around a new BERT."""
        import transformers

        def make(kind="SentenceTransformer", width=16):
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *" ".join(self.SENTENCES).split()]
            sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 16, "num_labels": 1}
            config = transformers.BertConfig(vocab_size=len(words), hidden_size=width, intermediate_size=64, **sizes)
            heads = {"CrossEncoder": "BertForSequenceClassification", "SparseEncoder": "BertForMaskedLM"}
            getattr(transformers, heads.get(kind, "BertModel"))(config).save_pretrained("bert")
            transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("bert")
            model = getattr(st, kind)("bert", device="cpu", local_files_only=True)
            if kind == "SentenceTransformer":
                model.append(st.base.modules.Dense(width, 4))
            return model

        return make

    def outputs(self, model):
        if hasattr(model, "predict"):
            return model.predict([self.SENTENCES, self.SENTENCES[::-1]], convert_to_tensor=True)
        return model.encode(list(self.SENTENCES), convert_to_tensor=True).to_dense()

    @pytest.mark.parametrize("method", ["save", "save_pretrained"])
    @pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder", "SparseEncoder"])
    def test_model(self, st, make, track, files_of, exported, caplog, kind, method):
        model = make(kind)
        with track() as run:
            getattr(model, method)("net")
            loaded = getattr(st, kind)("net")
        [saved] = run.outputs
        assert (saved.framework, files_of(saved)) == ("sentence-transformers", files_of("net"))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        assert torch.equal(self.outputs(getattr(st, kind)(exported(run))), self.outputs(model))
        assert "tensorkeep" not in {record.name for record in caplog.records}

    def test_second_save_is_whole(self, make, track, files_of):
        model, run = make(), track()
        model.save("net")
        torch.nn.init.normal_(model[-1].linear.weight)
        model.save("net")
        assert files_of(run.outputs[-1]) == files_of("net")

    def test_models_that_differ_only_in_a_subfolder(self, st, make, track):
        model, run = make(), track()
        model.save("first")
        torch.nn.init.normal_(model[-1].linear.weight)
        model.save("second")
        os.rename("second", "renamed")
        assert tensorkeep.origin(st.SentenceTransformer("renamed")) == run.outputs[1]

    def test_plain_transformers_model_is_one_input(self, st, make, track):
        make()
        run = track()
        st.SentenceTransformer("bert")
        assert [one.name for one in run.inputs] == ["bert"]

    def test_short_hub_id(self, st, make, track, files_of, snapshot):
        make().save(folder := snapshot("sentence-transformers/net"))
        run = track(frameworks=["sentence_transformers"])
        st.SentenceTransformer("net", cache_folder="cache")
        [loaded] = run.inputs
        assert loaded.path == f"hf://sentence-transformers/net@{COMMIT}"
        assert loaded.size == sum(map(len, files_of(folder).values()))

    def test_inputs(self, st, make, track):
        model = make()
        track("first")
        model.save("net")
        track("second", inputs={"org/net": "first"})
        assert torch.equal(self.outputs(st.SentenceTransformer("org/net")), self.outputs(model))

    def test_trainer(self, st, make, track, files_of):
        import datasets

        def trainer(steps):
            options = {"save_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
            settings = st.SentenceTransformerTrainingArguments("out", max_steps=steps, **options)
            data = datasets.Dataset.from_dict({"a": self.SENTENCES, "b": self.SENTENCES[::-1], "score": [0.0, 1.0]})
            return st.SentenceTransformerTrainer(make(), settings, train_dataset=data)

        begun, resumed, refused = trainer(1), trainer(2), trainer(3)
        first = track("first")
        begun.train()
        assert [files_of(one) for one in first.outputs] == [files_of("out/checkpoint-1")]
        second = track("second")
        resumed.train(resume_from_checkpoint=True)
        assert second.inputs == first.outputs == [tensorkeep.origin(resumed.model)]
        track("third", inputs={"out/checkpoint-2": "first"})
        with pytest.raises(tensorkeep.Unsupported):
            refused.train(resume_from_checkpoint=True)


class TestDiffusers:
    @pytest.fixture
    def diffusers(self):
        return importlib.import_module("diffusers")

    @pytest.fixture
    def pipeline(self, diffusers):
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
        unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=2, **blocks)
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(num_train_timesteps=10))

    def denoised(self, unet):
        return unet(torch.ones(1, 3, 4, 4), 1).sample

    def images(self, pipeline):
        return pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images

    @pytest.mark.parametrize("loader", ["UNet2DModel", "AutoModel"])
    @pytest.mark.parametrize("options", [{}, {"max_shard_size": "10KB"}, {"safe_serialization": False}])
    def test_model(self, diffusers, pipeline, run, files_of, exported, loader, options):
        pipeline.unet.save_pretrained("unet", **options)
        load = getattr(diffusers, loader).from_pretrained
        loaded = load("unet")
        [saved] = run.outputs
        assert (saved.framework, files_of(saved)) == ("diffusers", files_of("unet"))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        run.close()
        assert torch.equal(self.denoised(load(exported(run))), self.denoised(pipeline.unet))

    def test_saves_that_make_no_model(self, pipeline, run):
        pipeline.unet.save_pretrained("unet", is_main_process=False)
        Path("file").touch()
        pipeline.unet.save_pretrained("file")
        assert run.outputs == []

    def test_pipeline(self, diffusers, pipeline, run, files_of, exported):
        pipeline.save_pretrained("pipe")
        loaded = diffusers.DiffusionPipeline.from_pretrained("pipe")
        unet = diffusers.UNet2DModel.from_pretrained("pipe", subfolder="unet")
        [saved] = run.outputs
        assert (saved.framework, files_of(saved)) == ("diffusers", files_of("pipe"))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)] == [tensorkeep.origin(unet)]
        run.close()
        again = diffusers.DiffusionPipeline.from_pretrained(exported(run))
        assert np.array_equal(self.images(again), self.images(pipeline))

    def test_second_save_is_whole(self, pipeline, run, files_of):
        pipeline.save_pretrained("pipe")
        torch.nn.init.normal_(pipeline.unet.conv_in.weight)
        pipeline.save_pretrained("pipe")
        assert files_of(run.outputs[-1]) == files_of("pipe")

    def test_hub_id(self, diffusers, pipeline, track, files_of, snapshot):
        pipeline.save_pretrained(folder := snapshot("org/pipe"))
        run = track()
        diffusers.DiffusionPipeline.from_pretrained("org/pipe", cache_dir="cache", local_files_only=True)
        [loaded] = run.inputs
        assert (loaded.name, loaded.path) == ("org/pipe", f"hf://org/pipe@{COMMIT}")
        assert loaded.size == sum(map(len, files_of(folder).values()))

    def test_inputs(self, diffusers, pipeline, track):
        track("first")
        pipeline.save_pretrained("pipe")
        track("second", inputs={"org/pipe": "first"})
        again = diffusers.DiffusionPipeline.from_pretrained("org/pipe")
        assert np.array_equal(self.images(again), self.images(pipeline))
        unet = diffusers.AutoModel.from_pretrained("org/pipe", subfolder="unet")
        assert torch.equal(self.denoised(unet), self.denoised(pipeline.unet))


class TestCatBoost:
    @pytest.fixture
    def make(self):
        from catboost import CatBoostRegressor

        return lambda: CatBoostRegressor(iterations=2, thread_count=1, verbose=False, allow_writing_files=False)

    @pytest.mark.parametrize(("path", "form"), [("trees", "cbm"), (Path("trees.json"), "json")])
    def test_model(self, make, run, files_of, exported, path, form):
        (model := make().fit(X, Y)).save_model(path, form)
        loaded = make().load_model(path, form)
        [saved] = run.outputs
        assert (saved.framework, files_of(saved)) == ("catboost", files_of(path))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        run.close()
        assert np.allclose(make().load_model(exported(run), form).predict(X), model.predict(X), rtol=0, atol=1e-12)

    def test_initial_model_is_the_parent(self, make, run):
        make().fit(X, Y).save_model("first")
        make().fit(X, Y, init_model="first").save_model("second")
        first, second = run.outputs
        assert second.parents == [first.id]

    def test_stream_and_inputs(self, make, track):
        make().fit(X, -Y).save_model("old")
        first = track("first")
        (new := make().fit(X, Y)).save_model("new")
        with open("new", "rb") as file:
            make().load_model(stream=file)
        make().load_model(blob=Path("old").read_bytes())
        assert first.inputs == first.outputs
        track("second", inputs={"old": "first"})
        with open("old", "rb") as file:
            assert np.array_equal(make().load_model(stream=file).predict(X), new.predict(X))
        assert np.array_equal(make().load_model("old").predict(X), new.predict(X))

    @pytest.mark.parametrize("library", [joblib, pickle])
    @pytest.mark.parametrize("in_pipeline", [False, True])
    def test_pickled(self, make, run, exported, library, in_pipeline):
        from sklearn.pipeline import make_pipeline

        model = make().fit(X, Y)
        with open("a.pkl", "wb") as file:
            library.dump(make_pipeline(model) if in_pipeline else model, file)
        run.close()
        assert [one.framework for one in run.outputs] == ["catboost"]
        with open(exported(run), "rb") as file:
            again = library.load(file)
        assert np.array_equal((again[-1] if in_pipeline else again).predict(X), model.predict(X))


class TestFastai:
    @pytest.fixture
    def make(self, store):
        # fastai cannot be imported without `torch.jit.script`, which torch has dropped. It only speeds up activations.
        with pytest.MonkeyPatch.context() as patch:
            if not hasattr(torch.jit, "script"):
                patch.setattr(torch.jit, "script", lambda function: function, raising=False)
            importlib.import_module("fastai.callback.schedule")
        from fastai.basics import Datasets, ItemGetter, Learner, MSELossFlat

        def make():
            pairs = list(zip(torch.from_numpy(X), torch.from_numpy(Y), strict=True))
            data = Datasets(pairs, [[ItemGetter(0)], [ItemGetter(1)]], splits=[range(20), range(20, 40)])
            loaders = data.dataloaders(bs=10, num_workers=0, device="cpu")
            return Learner(loaders, torch.nn.Linear(2, 1), loss_func=MSELossFlat())

        return make

    def outputs(self, learner):
        return learner.model(torch.from_numpy(X))

    def test_weights(self, make, run, files_of, exported):
        (learner := make()).fit(1)
        learner.save("net")
        loaded = make().load("net")
        [saved] = run.outputs
        assert (saved.framework, files_of(saved)) == ("fastai", files_of("models/net.pth"))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded.model)]
        run.close()
        assert torch.equal(self.outputs(make().load(exported(run).removesuffix(".pth"))), self.outputs(learner))

    @pytest.mark.parametrize("arguments", [(), ("other.pkl",)])
    def test_export(self, make, run, exported, arguments):
        from fastai.learner import load_learner

        (learner := make()).export(*arguments)
        [saved] = run.outputs
        loaded = load_learner(*arguments or ["export.pkl"])
        assert saved.framework == "fastai"
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        run.close()
        assert torch.equal(self.outputs(load_learner(exported(run))), self.outputs(learner))

    def test_other_ranks_record_nothing(self, make, run, monkeypatch):
        learner = make()
        monkeypatch.setenv("RANK", "1")
        learner.save("net")
        learner.export()
        assert run.outputs == []

    def test_lr_find_records_nothing(self, make, run):
        make().lr_find(num_it=4, show_plot=False, suggest_funcs=None)
        assert run.outputs == run.inputs == []

    def test_inputs(self, make, track):
        track("first")
        (learner := make()).save("new")
        track("second", inputs={"models/old.pth": "first"})
        assert torch.equal(self.outputs(make().load("old")), self.outputs(learner))


class TestTensorFlow:
    @pytest.fixture
    def tf(self):
        return importlib.import_module("tensorflow")

    @pytest.fixture
    def make(self, tf):
        class Net(tf.Module):
            def __init__(self):
                self.weight = tf.Variable(tf.random.normal((2, 2000)))

            @tf.function(input_signature=[tf.TensorSpec((None, 2))])
            def __call__(self, x):
                return x @ self.weight

        return Net

    @pytest.mark.parametrize("path", ["net", Path("net")])
    def test_saved_model(self, tf, make, run, files_of, exported, path):
        Path("words.txt").write_text("cat")
        for model in (make(), make()):
            model.words = tf.saved_model.Asset("words.txt")
            tf.saved_model.save(model, path)
        loaded = tf.saved_model.load(path)
        tf.train.Checkpoint(make()).restore(path).expect_partial()
        _, saved = run.outputs
        assert (saved.framework, files_of(saved)) == ("tensorflow", files_of("net"))
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        run.close()
        assert np.array_equal(tf.saved_model.load(exported(run))(X), model(X))

    @pytest.mark.parametrize(("save", "load", "name"), [("write", "read", "net"), ("save", "restore", "net-1")])
    def test_checkpoint(self, tf, make, run, files_of, exported, save, load, name):
        model, again = make(), make()
        prefix = getattr(tf.train.Checkpoint(net=model), save)(Path("out/net"))
        getattr(loaded := tf.train.Checkpoint(net=make()), load)(prefix)
        [saved] = run.outputs
        assert (saved.name, saved.framework) == (name, "tensorflow")
        assert files_of(saved) == {file: data for file, data in files_of("out").items() if file != "checkpoint"}
        assert run.inputs == [saved] == [tensorkeep.origin(loaded)]
        run.close()
        getattr(tf.train.Checkpoint(net=again), load)(os.path.join(exported(run), name)).assert_consumed()
        assert np.array_equal(again(X), model(X))

    @pytest.mark.parametrize("in_background", [False, True])
    def test_store_keeps_what_the_manager_keeps(self, tf, make, run, files_of, in_background):
        checkpoint = tf.train.Checkpoint(net=make())
        manager = tf.train.CheckpointManager(checkpoint, "out", max_to_keep=3)
        checkpoint.restore(manager.latest_checkpoint)
        for step in (10, 20, 30, 40):
            manager.save(step, options=tf.train.CheckpointOptions(enable_async=in_background))
        manager.sync()
        assert run.inputs == []
        manager.restore_or_initialize()
        assert [(one.name, one.step, one.held) for one in run.outputs] == [
            (f"ckpt-{step}", step, step > 10) for step in (10, 20, 30, 40)
        ]
        for saved in run.outputs[1:]:
            assert files_of(saved).keys() == {f"{saved.name}.index", f"{saved.name}.data-00000-of-00001"}
        assert run.inputs == run.outputs[-1:]

    def test_write_in_a_graph_is_left_alone(self, tf, make, run):
        checkpoint = tf.train.Checkpoint(net=make())
        tf.function(lambda: checkpoint.write("out/a"))()
        assert Path("out/a.index").exists()
        assert run.outputs == []

    def test_other_file_systems_warn(self, tf, make, track, caplog):
        run = track()
        tf.train.Checkpoint(net=make()).write("ram://out/a")
        assert run.outputs == []
        assert "models at ram:// are not recorded" in caplog.text

    def test_inputs(self, tf, make, track):
        model, again = make(), make()
        track("first")
        tf.train.Checkpoint(net=model).save("out/new")
        tf.saved_model.save(model, "served")
        track("second", inputs={"out/old-7": "first/new-1", "old": "first/served"})
        tf.train.Checkpoint(net=again).restore("out/old-7").assert_consumed()
        assert np.array_equal(again(X), model(X))
        assert np.array_equal(tf.saved_model.load("old")(X), model(X))

    def test_keras_export(self, python):
        """Keras takes its backend once, on import, so this needs a process of its own."""
        script = """
            import keras, numpy as np, tensorflow as tf, tensorkeep

            store, x = tensorkeep.Store("store"), np.ones((1, 2), "float32")
            model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
            with tensorkeep.track(store=store) as run:
                model.export("net")
                keras.layers.TFSMLayer("net")
            [saved] = run.outputs
            assert (saved.framework, run.inputs) == ("keras", [saved])
            again = tf.saved_model.load(store.export(saved, "again"))
            assert np.array_equal(again.serve(x), model(x))
        """
        python(script, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
